"""Puts the layers of a `DynamicCache` on our paged layout, in place, and takes them off it again.

The cache stays the object that `generate` or the user made. Whatever a paged layer cannot do, such as give its `keys`,
first turns all layers back into what they were.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from cpu_ops._ops.attention import write_kv_cache
from cpu_ops._optimize.transformers.pages import Pages


class PagedState:
    """What the paged layers of one cache share.

    Attributes:
        is_real: [rows, tokens], false for padding. Only the real tokens are in `pages`.
        length_reads: How often the number of tokens has been asked for. A replay would not see it change.
    """

    def __init__(self, cache: Any, is_real: Tensor, pages: Pages, give_back: Callable[[Pages], None]) -> None:
        self.is_real, self.pages, self.length_reads = is_real, pages, 0
        weakref.finalize(self, give_back, pages).atexit = False
        pages.clear(len(is_real))
        if is_real.any():
            slots = pages.append(is_real.sum(1).tolist(), None).slot_mapping
            for layer, memory in zip(cache.layers, pages.memories, strict=True):
                keys, values = (x.transpose(1, 2)[is_real] for x in (layer.keys, layer.values))
                write_kv_cache(keys, values, memory, slots)

        # The references are weak so that the pages are given back as soon as the cache is gone.
        self._layers = [weakref.ref(layer) for layer in cache.layers]
        for number, layer in enumerate(cache.layers):
            layer.reset()
            dense = type(layer), vars(layer)
            layer.__dict__ = {"_state": self, "_is_first": number == 0, "_dense": dense, "is_initialized": True}
            layer.__class__ = _PagedLayer

    @staticmethod
    def of(cache: Any) -> "PagedState | None":
        layers = getattr(cache, "layers", None)
        return layers[0]._state if layers and isinstance(layers[0], _PagedLayer) else None

    @staticmethod
    def can_take(cache: Any, layers: int) -> bool:
        """A sliding window's layer will do until it has dropped a token."""
        if type(cache) is not DynamicCache or cache.offloading or len(cache.layers) != layers:
            return False
        return all(
            type(x) in (DynamicLayer, DynamicSlidingWindowLayer)
            and x.get_seq_length() == cache.get_seq_length() == (x.keys.shape[-2] if x.get_seq_length() else 0)
            for x in cache.layers
        )

    def make_dense(self) -> None:
        for number, reference in enumerate(self._layers):
            if (layer := reference()) is None:
                continue
            kind, attributes = layer._dense
            object.__setattr__(layer, "__class__", kind)
            layer.__dict__ = attributes
            if self.is_real.shape[1] > 0:
                layer.update(*map(self._padded, self.pages.read(number)))

    def _padded(self, tokens: Tensor) -> Tensor:
        padded = tokens.new_zeros(*self.is_real.shape, *tokens.shape[1:])
        padded[self.is_real] = tokens
        return padded.transpose(1, 2)

    def select_rows(self, indices: Any) -> None:
        rows = torch.arange(len(self.is_real), device="cpu")[indices]
        self.is_real = self.is_real[rows]
        self.pages.select_rows(rows.tolist())

    def crop(self, tokens: int) -> None:
        self.is_real = self.is_real[:, :-tokens]
        self.pages.shorten(self.is_real.sum(1).tolist())


def _on_dense_layer(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._made_dense(), name)(*args, **kwargs)


class _PagedLayer(CacheLayerMixin):
    """A cache passes each call on to all its layers. They share one state, so only the first acts."""

    _state: PagedState
    _is_first: bool
    _dense: tuple[type, dict[str, Any]]
    is_croppable = True

    update = _on_dense_layer("update")
    reset = _on_dense_layer("reset")
    get_mask_sizes = _on_dense_layer("get_mask_sizes")
    lazy_initialization = _on_dense_layer("lazy_initialization")

    @property
    def is_sliding(self) -> bool:
        return self._dense[0] is DynamicSlidingWindowLayer

    def get_seq_length(self) -> int:
        self._state.length_reads += 1
        return self._state.is_real.shape[1]

    def get_max_length(self) -> int:
        return self._dense[1].get("sliding_window", -1)

    def batch_select_indices(self, indices: Any) -> None:
        if self._is_first:
            self._state.select_rows(indices)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._state.is_real), device="cpu").repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:  # Transformers refuses that.
            self._made_dense().crop(tokens_to_remove)
        elif tokens_to_remove < 0 and self._is_first:
            self._state.crop(-tokens_to_remove)

    def _made_dense(self) -> Any:
        self._state.make_dense()
        return self

    def __getattr__(self, name: str) -> Any:
        kind, attributes = self._dense
        if name not in attributes and not hasattr(kind, name):
            raise AttributeError(name)
        return getattr(self._made_dense(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._made_dense(), name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._made_dense().__reduce_ex__(protocol)
