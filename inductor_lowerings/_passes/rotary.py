"""Rewrites Transformers' rotary embedding, so that Inductor makes one loop of it and computes each cosine once."""

from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_lowerings._fx import internals
from inductor_lowerings._fx.graph import (
    CONVERT,
    arguments,
    aten,
    calls,
    equal,
    insert,
    is_call,
    replace,
    value,
    why_not_ours,
)
from inductor_lowerings._fx.strides import strides_matter

prims = torch.ops.prims


def _half(node: Any, second: bool) -> Node | None:
    """If `node` is the first (or second) half of a tensor's last axis, returns that tensor."""
    if not is_call(node, aten.slice.Tensor):
        return None
    whole, axis, start, _, step = arguments(node).values()
    size, half = value(whole).shape[-1], value(node).shape[-1]
    fits = isinstance(size, int) and axis in (-1, value(whole).dim() - 1) and step == 1 and equal(size, 2 * half)
    return whole if fits and (start or 0) == (half if second else 0) else None


def rotated(node: Node) -> Node | None:
    """Matches cat([-x[..., half:], x[..., :half]], -1). Returns x."""
    parts, axis = arguments(node).values()
    if len(parts) != 2 or axis not in (-1, value(node).dim() - 1) or not is_call(parts[0], aten.neg.default):
        return None
    x = _half(parts[1], second=False)
    return x if x is _half(parts[0].args[0], second=True) else None


def _by_indexing(before: Node, x: Node) -> Node:
    """Computes the same rotation by flipping the two halves and multiplying them by (-1, 1).

    Inductor fuses that into the loop that reads it, while a concatenation gets a buffer and two loops of its own.
    """
    tensor = value(x)
    size = int(tensor.shape[-1])
    leading = [
        length if isinstance(length, int) else insert(before, aten.sym_size.int, x, axis)
        for axis, length in enumerate(tensor.shape[:-1])
    ]
    halves = insert(before, aten.reshape.default, x, [*leading, 2, size // 2])
    swapped = insert(before, prims.rev.default, halves, [len(leading)])
    signs = insert(
        before, prims.iota.default, 2, start=-1, step=2, dtype=torch.int64, device=tensor.device, requires_grad=False
    )
    signs = insert(before, CONVERT, insert(before, aten.unsqueeze.default, signs, 1), tensor.dtype)
    return insert(before, aten.reshape.default, insert(before, aten.mul.Tensor, swapped, signs), [*leading, size])


def sine_behind(factor: Any) -> Node | None:
    """The sin or cos from which `factor` is made, by a chain of ops that each take it as their first operand."""
    while isinstance(factor, Node) and factor.args and not is_call(factor, aten.sin.default, aten.cos.default):
        factor = factor.args[0]
    return factor if is_call(factor, aten.sin.default, aten.cos.default) else None


def _compute_once(factor: Any) -> None:
    """Inductor treats sin and cos as cheap, and would compute them again for every head of every layer."""
    if sine := sine_behind(factor):
        internals.keep_in_memory(sine)


def rewrite_rotations(graph: Graph) -> None:
    for node in calls(graph, aten.cat.default):
        if (x := rotated(node)) and not why_not_ours(x) and not strides_matter(node):
            for product in (user for user in (*node.users, *x.users) if is_call(user, aten.mul.Tensor)):
                _compute_once(product.args[1])
            replace(node, _by_indexing(node, x))
