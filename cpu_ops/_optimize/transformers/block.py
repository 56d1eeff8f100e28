"""Calls a block of a Transformers model in such a way that one graph serves every layer.

A block finds its layer of the cache by its number, and Dynamo would compile it again for each. So it gets a stand-in
for the cache, which has that layer at every index.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import Cache, DynamicCache, EncoderDecoderCache, StaticCache

from cpu_ops._optimize.regions import Compiler, Region
from cpu_ops._optimize.transformers.attention import Layout, PackedCall, PagedAttention, current_call


class Block(Region):
    def __init__(self, module: nn.Module, compiler: Compiler, packed_compiler: Compiler) -> None:
        super().__init__(module, compiler)
        self.packed_compiler = packed_compiler
        numbers = {getattr(part, "layer_idx", None) for part in module.modules()} - {None}
        self._layer: Any = numbers.pop() if len(numbers) == 1 else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and (call := current_call.get()):
            return self._run_packed(call, args, kwargs)
        if torch.is_grad_enabled() or not self.is_for_inference(args, kwargs):
            return self.__wrapped__(*args, **kwargs)
        caches = [x for x in (*args, *kwargs.values()) if isinstance(x, Cache)]
        stand_in = _stand_in(caches[0], self._layer) if len(caches) == 1 else None
        if stand_in is None:
            return self.compiler(self.__wrapped__, args, kwargs)
        result = self.compiler(
            self.__wrapped__, *_replace_arguments(args, kwargs, lambda x: stand_in if x is caches[0] else x)
        )
        if isinstance(stand_in, EncoderDecoderCache):
            caches[0].is_updated[self._layer] = stand_in.is_updated.item
        return result

    def _run_packed(self, call: PackedCall, args: Any, kwargs: Any) -> Any:
        memory = call.memories[call.blocks_done]
        call.blocks_done += 1

        def packed(argument: Any) -> Any:
            if isinstance(argument, Cache):
                return _NoCache()
            return tree_map_only(Tensor, lambda x: _packed(x, call), argument) if _has_tensors(argument) else argument

        args, kwargs = _replace_arguments(args, kwargs, packed)
        layout = Layout(*(_varying(x, *range(x.dim())) for x in call.layout[:4]), None)  # type: ignore[call-arg]
        kwargs["cpu_ops_attention"] = PagedAttention(_varying(memory, 0), layout)
        result = self.packed_compiler(self.__wrapped__, args, kwargs)
        return tree_map_only(Tensor, lambda x: _padded(x, call), result)


def _replace_arguments(args: Any, kwargs: dict[str, Any], new: Any) -> tuple[Any, dict[str, Any]]:
    return tuple(map(new, args)), {name: new(x) for name, x in kwargs.items()}


def _has_tensors(argument: Any) -> bool:
    return isinstance(argument, Tensor | tuple | list | dict)


def _varying(tensor: Tensor, *axes: int) -> Tensor:
    """Marks sizes as dynamic. The alias is no view, whose base Dynamo would guard on too."""
    tensor = tensor.detach()
    torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
    return tensor


def _packed(x: Tensor, call: PackedCall) -> Tensor | None:
    """[rows or 1, tokens, ...] becomes [1, real tokens, ...]. The mask, which has no elements, is dropped."""
    if x.numel() == 0:
        return None
    flat = x.expand(*call.shape, *x.shape[2:]).flatten(0, 1)
    flat = flat.contiguous() if call.layout.places is None else flat.index_select(0, call.layout.places)
    return _varying(flat[None], 1)


def _padded(x: Tensor, call: PackedCall) -> Tensor:
    flat, places = x[0], call.layout.places
    if places is not None:
        flat = flat.new_zeros(call.shape[0] * call.shape[1], *flat.shape[1:]).index_copy_(0, places, flat)
    return flat.unflatten(0, call.shape)


class _NoCache:
    """In a packed batch, attention itself writes to the cache."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


class _AnyIndex:
    """A list or a dictionary that has the same item at every index."""

    def __init__(self, item: Any, length: int = 1) -> None:
        self.item, self._length = item, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, _index: int) -> Any:
        return self.item

    def __setitem__(self, _index: int, item: Any) -> None:
        self.item = item

    def get(self, _index: int) -> Any:
        return self.item


class _OneLayer(Cache):
    def __init__(self, cache: Cache, layer: int) -> None:
        super().__init__(layers=_AnyIndex(cache.layers[layer], len(cache.layers)))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.layers.item.get_seq_length()

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return super().has_previous_state(0, state_idx)


def _stand_in(cache: Cache, layer: int | None) -> Cache | None:
    """None for a cache of any class but the usual ones, or for a block that does not own exactly one of its layers."""
    if type(cache) is EncoderDecoderCache:
        parts = [_stand_in(part, layer) for part in (cache.self_attention_cache, cache.cross_attention_cache)]
        if None in parts:
            return None
        both = object.__new__(EncoderDecoderCache)
        both.self_attention_cache, both.cross_attention_cache = parts
        both.is_updated = _AnyIndex(cache.is_updated.get(layer, False))
        return both
    is_usual = type(cache) in (DynamicCache, StaticCache) and not cache.offloading
    return _OneLayer(cache, layer) if is_usual and layer is not None and layer < len(cache.layers) else None
