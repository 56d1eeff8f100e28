"""Fuses rotary embedding, and any norms of the queries and keys before it, with the write to the KV cache.

The fused op gives the bits of the loops that Inductor would generate: both work in float32 and round once.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from cpu_ops._runtime.library import ops
from inductor_lowerings._fx import graph as tools
from inductor_lowerings._fx import internals
from inductor_lowerings._fx.graph import CONVERT, RESHAPES, arguments, aten, calls, equal, insert, is_call, log, value
from inductor_lowerings._passes import rotary
from inductor_lowerings._passes.norm import match_norm

_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


@dataclass(frozen=True)
class _Rotation:
    """x is [..., tokens, heads, head_size]. cos and sin are [..., tokens, width], the same for every head."""

    x: Node
    cos: Node
    sin: Node
    norm: Node | None = None
    eps: float = 0.0


def fuse_rotary_writes(graph: Graph) -> None:
    positions = {node: i for i, node in enumerate(graph.nodes)}
    tables = _Tables()
    for write in calls(graph, *internals.FUNCTIONALIZED):
        attention = _attention_after(write) if write.args[0] is ops.write_kv_cache.default else None
        if not attention:
            continue
        query, key = _rotation(attention.args[0]), _rotation(write.kwargs["key"])
        if not query or not key or (query.cos, query.sin) != (key.cos, key.sin):
            log.debug("%s: not fused, since its keys and queries are not rotated in a form that we know", write.name)
        elif query.norm and key.norm and query.eps != key.eps:
            log.debug("%s: not fused, since its two norms have different epsilons", write.name)
        elif any(positions[node] > positions[write] for node in (query.x, query.norm) if node):
            log.debug("%s: not fused, since its queries are computed after it", write.name)
        else:
            _fuse(write, attention, query, key, tables)


def _attention_after(write: Node) -> Node | None:
    """The paged attention that reads the cache as the write leaves it, if there is just one."""
    caches = [user for user in write.users if user.args[1] == 1]
    readers = [user for cache in caches for user in cache.users if is_call(user, ops.paged_attention.default)]
    return readers[0] if len(readers) == 1 else None


def _fuse(write: Node, attention: Node, query: _Rotation, key: _Rotation, tables: "_Tables") -> None:
    rotated_query, rotated_key = attention.args[0], write.kwargs["key"]
    kwargs = {
        **write.kwargs,
        "query": insert(write, aten.reshape.default, query.x, [-1, *value(rotated_query).shape[1:]]),
        "key": insert(write, aten.reshape.default, key.x, [-1, *value(rotated_key).shape[1:]]),
        "cos": tables.as_float32_rows(write, key.cos),
        "sin": tables.as_float32_rows(write, key.sin),
        "query_norm": query.norm,
        "key_norm": key.norm,
        "norm_eps": query.eps or key.eps,
        "norm_lanes": internals.reduction_lanes(value(key.x).dtype),
    }
    with internals.fake_mode():
        result = value(rotated_query).new_empty(value(rotated_query).shape)
    internals.retarget(write, ops._rotary_write.default, kwargs, result)
    attention.update_arg(0, insert(attention, operator.getitem, write, 0))
    tools.erase_if_unused(rotated_query, rotated_key)


def _rotation(heads: Any) -> _Rotation | None:
    """Matches the rotation that gives `heads`, which is [tokens, heads, head_size]."""
    shape = value(heads).shape
    node = _before_reshapes(heads)
    if not isinstance(shape[1] * shape[2], int) or not equal(value(node).shape[-2:], shape[1:]):
        return None
    found = _as_in_transformers(node) or _as_in_vllm(node)
    if not found or value(found.x).dtype != value(heads).dtype or not equal(value(found.x).shape, value(node).shape):
        return None
    for table in (found.cos, found.sin):
        *rows, width = value(table).shape
        if not isinstance(width, int) or not equal(value(table).numel(), shape[0] * width):
            return None
        if not rows or not equal(rows[-1], shape[0]):
            return None
    norm = match_norm(_before_reshapes(found.x))
    if norm and "norm_eps" in norm and equal(value(norm["x"]).shape[-1], shape[2]):
        return replace(found, x=norm["x"], norm=norm["norm"], eps=norm["norm_eps"])
    # Inductor would compute anything else in the rotation's loop, and skip the rounding that a buffer of its own adds.
    return found if _is_in_memory(found.x) else None


def _before_reshapes(node: Any) -> Any:
    while is_call(node, *RESHAPES, aten.clone.default):
        node = node.args[0]
    return node


def _is_in_memory(node: Node) -> bool:
    """Whether it is an input of the graph or the result of one of our ops, or a part of either."""
    while is_call(
        node, *RESHAPES, aten.slice.Tensor, aten.split_with_sizes.default, aten.split.Tensor, operator.getitem
    ):
        node = node.args[0]  # type: ignore[assignment]
    return node.op == "placeholder" or getattr(node.target, "namespace", None) == "cpu_ops"


def _operands(node: Any, target: Any) -> Any:
    """The two operands of a product, or of a sum or difference with no `alpha`. If it is not one, they are None."""
    return node.args if is_call(node, target) and len(node.args) == 2 and not node.kwargs else (None, None)


def _before_head_axis(table: Any, axis: int) -> Node | None:
    """Matches table.unsqueeze(axis), where `axis` is counted from the end."""
    is_match = is_call(table, aten.unsqueeze.default) and table.args[1] in (axis, value(table).dim() + axis)
    return table.args[0] if is_match else None


def _as_in_transformers(node: Any) -> _Rotation | None:
    """Matches x * cos + rotate_half(x) * sin, on a transposed x of [batch, heads, tokens, head_size]."""
    if not is_call(node, aten.permute.default) or node.args[1] != _SWAP_HEADS_AND_TOKENS:
        return None
    (x, cos), (swapped, sin) = (_operands(term, aten.mul.Tensor) for term in _operands(node.args[0], aten.add.Tensor))
    if not is_call(x, aten.permute.default) or x.args[1] != _SWAP_HEADS_AND_TOKENS:
        return None
    heads, cos, sin = x.args[0], _before_head_axis(cos, -3), _before_head_axis(sin, -3)
    if not (cos and sin and is_call(swapped, aten.cat.default) and rotary.rotated(swapped) is x):
        return None
    is_as_wide = all(equal(value(table).shape[-1], value(x).shape[-1]) for table in (cos, sin))
    return _Rotation(heads, cos, sin) if is_as_wide else None


def _as_in_vllm(node: Any) -> _Rotation | None:
    """Matches cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1), where x1 and x2 are the halves of x."""
    if not is_call(node, aten.cat.default):
        return None
    parts, axis = arguments(node).values()
    if len(parts) != 2 or axis not in (-1, value(node).dim() - 1):
        return None
    terms = (*_operands(parts[0], aten.sub.Tensor), *_operands(parts[1], aten.add.Tensor))
    (x1, cos), (x2, sin), *second_half = (tuple(_operands(term, aten.mul.Tensor)) for term in terms)
    if second_half != [(x2, cos), (x1, sin)] or not all(is_call(half, operator.getitem) for half in (x1, x2)):
        return None
    split = x1.args[0]
    if not is_call(split, aten.split.Tensor) or (x1.args, x2.args) != ((split, 0), (split, 1)):
        return None
    x, half, axis = arguments(split).values()
    cos, sin = _before_head_axis(cos, -2), _before_head_axis(sin, -2)
    if not (cos and sin and axis in (-1, value(x).dim() - 1) and equal(value(x).shape[-1], 2 * half)):
        return None
    return _Rotation(x, cos, sin) if all(equal(value(table).shape[-1], half) for table in (cos, sin)) else None


class _Tables:
    """Makes the op's `cos` and `sin`, once for all layers. In vLLM's models each layer looks the same rows up anew."""

    _LOOK_UPS = (aten.index.Tensor, aten.slice.Tensor, aten.split.Tensor, operator.getitem)

    def __init__(self) -> None:
        self._made: dict[Any, Node] = {}

    def as_float32_rows(self, before: Node, table: Any) -> Node:
        key = self._identity(table)
        if key not in self._made:
            # Inductor would not round a cosine that it has computed in float32. See rotary.py.
            if is_call(table, CONVERT) and rotary.sine_behind(table):
                table = table.args[0]
            if value(table).dtype != torch.float32:
                table = insert(before, CONVERT, table, torch.float32)
            self._made[key] = insert(before, aten.reshape.default, table, [-1, value(table).shape[-1]])
        return self._made[key]

    def _identity(self, node: Node) -> Any:
        """Is equal for two nodes that look up the same values."""
        return (node.target, map_arg(node.args, self._identity)) if is_call(node, *self._LOOK_UPS) else node
