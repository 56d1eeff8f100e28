"""Turns a call of a model into a packed batch, and finds the pages for its keys and values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from cpu_ops._optimize.transformers import attention
from cpu_ops._optimize.transformers.attention import Layout, PackedCall, current_call
from cpu_ops._optimize.transformers.cache import PagedState
from cpu_ops._optimize.transformers.pages import HeadShape, Pages

# A call with any other argument, such as an image or labels, is left as it is.
_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"}
_ARGUMENTS = _INPUTS | {"cache", "use_cache", "logits_to_keep", "return_dict", "output_hidden_states"}

# A larger cache is freed after use, and the next one is recorded anew.
_MOST_SPARE_BYTES = 1 << 30


@dataclass(frozen=True)
class Batch:
    """A call that can be packed. `arguments` lack the mask, and `state` is None if there is no cache.

    The call runs inside a `with`, after which the cache has its tokens, unless it has failed.
    """

    arguments: dict[str, Any]
    shape: tuple[int, ...]
    layout: Layout
    pages: Pages
    state: PagedState | None
    is_real: Tensor  # For the cached tokens and the new ones.
    give_back: Callable[[Pages], None]

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type | None, *_: Any) -> None:
        if self.state is None:
            self.give_back(self.pages)
        elif error:
            self.pages.shorten(self.state.is_real.sum(1).tolist())
        else:
            self.state.is_real = self.is_real


class Packer:
    def __init__(self, model: Any, shapes: list[HeadShape], is_causal: bool) -> None:
        self._config, self._shapes, self._is_causal = model.config.get_text_config(), shapes, is_causal
        self._embedding = model.get_input_embeddings()
        self._spares: dict[bool, Pages] = {}  # By whether they keep their tokens.

    def _borrow(self, *, keeps_tokens: bool) -> Pages:
        pages, dtype = self._spares.pop(keeps_tokens, None), self._embedding.weight.dtype
        return pages if pages and pages.dtype == dtype else Pages(self._shapes, dtype, keeps_tokens=keeps_tokens)

    def give_back(self, pages: Pages) -> None:
        if sum(memory.nbytes for memory in set(pages.memories)) <= _MOST_SPARE_BYTES:
            self._spares[pages.keeps_tokens] = pages

    def pack(self, arguments: dict[str, Any]) -> Batch | None:
        """Reserves the call's slots. Returns None, with nothing changed, for a call that cannot be packed."""
        given = {name for name, x in arguments.items() if x is not None and x is not False}
        if not given <= _ARGUMENTS or len(inputs := given & {"input_ids", "inputs_embeds"}) != 1:
            return None
        tokens, mask, cache = arguments[inputs.pop()], arguments.get("attention_mask"), arguments.get("cache")
        if not isinstance(tokens, Tensor) or tokens.dim() < 2 or tokens.numel() == 0:
            return None
        if self._config._attn_implementation != attention.NAME or torch.is_autocast_enabled("cpu"):
            return None
        rows, count = shape = tokens.shape[:2]
        is_real = _as_booleans(mask, rows, count + (0 if cache is None else cache.get_seq_length()))
        if is_real is None or not (counts := is_real[:, -count:].sum(1).tolist()) or not any(counts):
            return None
        places = None if sum(counts) == rows * count else is_real[:, -count:].flatten().nonzero()[:, 0]
        # Padding gets no results of its own. `generate` reads those of a row's last token, and a pooler of its first.
        is_read = is_real[:, -1] if self._is_causal else is_real[:, 0]
        if places is not None and (cache is not None or not self._is_causal) and not is_read.all():
            return None
        if cache is not None and not self._is_causal:
            return None

        use_cache = arguments.get("use_cache")
        if cache is None and self._is_causal and (self._config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache(config=self._config)
        arguments = {name: x for name, x in arguments.items() if name != "attention_mask"}
        if cache is None:
            if mask is None and "position_ids" in given:  # Transformers finds sequences in the positions.
                return None
            pages, state = self._borrow(keeps_tokens=False), None
            pages.clear(rows)
        elif state := self._state_of(cache, is_real[:, :-count]):
            pages, arguments["cache"] = state.pages, cache
        else:
            return None
        return Batch(arguments, tuple(shape), pages.append(counts, places), pages, state, is_real, self.give_back)

    def _state_of(self, cache: Any, was_real: Tensor) -> PagedState | None:
        if state := PagedState.of(cache):
            if state.pages.shapes is self._shapes and torch.equal(state.is_real, was_real):
                return state
            state.make_dense()
        if not PagedState.can_take(cache, len(self._shapes)):
            return None
        if was_real.shape[1] > 0 and (len(cache.layers[0].keys), cache.layers[0].keys.dtype) != (
            len(was_real),
            self._embedding.weight.dtype,
        ):
            return None
        return PagedState(cache, was_real, self._borrow(keeps_tokens=True), self.give_back)


def _as_booleans(mask: Any, rows: int, tokens: int) -> Tensor | None:
    if mask is None:
        return torch.ones(rows, tokens, dtype=torch.bool, device="cpu")
    return mask != 0 if isinstance(mask, Tensor) and mask.shape == (rows, tokens) else None


def run_packed(forward: Callable[..., Any], arguments: dict[str, Any], call: PackedCall) -> Any:
    # Transformers passes a mask with four axes on to the blocks as it is.
    mask = call.layout.seq_lens[:0].view(torch.bool).view(call.shape[0], 1, call.shape[1], 0)
    token = current_call.set(call)
    try:
        return forward(**arguments, attention_mask=mask)
    finally:
        current_call.reset(token)
