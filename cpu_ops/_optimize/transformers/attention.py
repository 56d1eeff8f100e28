"""Our entry in Transformers' `AttentionInterface`, and the packed batch that it attends to.

In a packed batch, the real tokens of all rows lie end to end as one row, with no padding.
"""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from cpu_ops._ops.attention import paged_attention, write_kv_cache

NAME = "cpu_ops"


class Layout(NamedTuple):
    """Where the tokens of a packed batch are. docs/api.md describes the first four."""

    slot_mapping: Tensor
    block_table: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor
    places: Tensor | None  # Of the real tokens in the flattened batch, or None if it has no padding.


@dataclass
class PackedCall:
    """A call of a model whose blocks get packed batches. Each block takes the next of `memories` as its KV cache."""

    shape: tuple[int, ...]  # [rows, tokens], with the padding.
    layout: Layout
    memories: list[Tensor]
    blocks_done: int = 0


current_call: contextvars.ContextVar[PackedCall | None] = contextvars.ContextVar("cpu_ops_call", default=None)


def is_causal(module: Any, kwargs: dict[str, Any]) -> bool:
    return getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]


class PagedAttention:
    """The attention of one block, in a packed batch."""

    def __init__(self, memory: Tensor, layout: Layout) -> None:
        self.memory, self.layout = memory, layout

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **kwargs: Any) -> Any:
        """Takes [1, heads, tokens, head_size], and gives [1, tokens, heads, head_size]."""
        query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        slots, batch = self.layout.slot_mapping, self.layout[1:4]
        write_kv_cache(key, value, self.memory, slots)
        options: Any = {"scale": kwargs.get("scaling"), "sliding_window": kwargs.get("sliding_window")}
        return paged_attention(query, self.memory, *batch, causal=is_causal(module, kwargs), **options)[None], None


def _attend(*args: Any, cpu_ops_attention: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """Without a packed batch this is "sdpa", which the compiler then puts on our dense attention."""
    return (cpu_ops_attention or sdpa_attention_forward)(*args, **kwargs)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
