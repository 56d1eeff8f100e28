"""Replaces matmuls with our linear op.

Torch decomposes `linear` into reshape, mm, reshape. The reshapes are undone here, so that the op has the shape that the
model gave it, and the later passes find its neighbours next to it.
"""

from typing import Any

from torch.fx import Graph, Node

from cpu_ops import _providers
from cpu_ops._runtime.library import ops
from inductor_lowerings._fx.graph import (
    RESHAPES,
    arguments,
    aten,
    calls,
    equal,
    insert,
    is_call,
    log,
    only_user,
    replace,
    reshape,
    value,
    why_not_ours,
)
from inductor_lowerings._fx.linear import Linear, linears


def replace_matmuls(graph: Graph) -> None:
    provider = _providers.for_plain_operands().name
    for node in calls(graph, ops.linear.default):
        Linear(**arguments(node), provider=provider).replace(node)
    for node in calls(graph, aten.mm.default, aten.addmm.default, aten.bmm.default):
        if reason := _replace(node, provider):
            log.debug("%s: left to Inductor, since %s", node.name, reason)
    for node in linears(graph):
        while _keeps_last_axis(view := only_user(node), node):
            node = _reshaped(Linear.of(node), view).replace(view)


def _replace(node: Node, provider: str) -> str | None:
    """Replaces one matmul, or returns the reason why it cannot."""
    *added, x, b = node.args
    if reason := why_not_ours(node, *node.args):
        return reason
    if any(factor != 1 for factor in node.kwargs.values()):
        return "it has an alpha or a beta"
    if node.target is aten.bmm.default and (b := _shared_matrix(b)) is None:
        return "each entry of its batch has a matrix of its own"

    linear = Linear(x, _transposed(node, b), provider=provider)
    if not added:
        linear.replace(node)
    elif equal(value(added[0]).shape, value(node).shape[1:]):
        linear.but(bias=added[0]).replace(node)
    else:
        replace(node, insert(node, aten.add.Tensor, linear.insert(node), added[0]))
    return None


def _transposed(before: Node, matrix: Any) -> Any:
    if is_call(matrix, aten.permute.default) and [axis % 2 for axis in matrix.args[1]] == [1, 0]:
        return matrix.args[0]
    return insert(before, aten.permute.default, matrix, [1, 0])


def _shared_matrix(batch: Any) -> Any:
    """The one matrix that `batch` repeats, or None.

    If the leading axes of x cannot be flattened without a copy, `matmul` expands the weight and calls bmm.
    """
    shape = value(batch).shape[-2:]
    while is_call(batch, aten.expand.default, *RESHAPES) and equal(value(batch.args[0]).shape[-2:], shape):
        batch = batch.args[0]
    return batch if value(batch).dim() == 2 else None


def _keeps_last_axis(view: Any, node: Node) -> bool:
    return is_call(view, *RESHAPES) and equal(value(view).shape[-1:], value(node).shape[-1:]) and view.args[0] is node


def _reshaped(linear: Linear, view: Any) -> Linear:
    """The same op with its inputs reshaped, so that its result has the shape of `view`."""

    def rows_like_view(operand: Node) -> Node:
        width = value(operand).shape[-1]
        width = width if isinstance(width, int) else insert(view, aten.sym_size.int, operand, value(operand).dim() - 1)
        # A size of -1 would be ambiguous if K is 0, so sizes that are known are spelt out.
        sizes = zip(value(view).shape[:-1], view.args[1], strict=False)
        return reshape(view, operand, [*(size if isinstance(size, int) else given for size, given in sizes), width])

    return linear.but(x=rows_like_view(linear.x), residual=linear.residual and rows_like_view(linear.residual))
