"""Tells whether a rewrite may change the strides of a tensor.

Our ops return dense tensors, which may be laid out differently from the tensors that they replace. Inductor restores
the strides of a graph's outputs, but an op such as `as_strided` inside the graph would silently read other elements.
"""

import operator
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node

from inductor_lowerings._fx import internals
from inductor_lowerings._fx.graph import aten, equal, is_call, value

# Ops whose result, or whose validity, depends on how their first operand lies in memory.
_READ_STRIDES = (
    *(op.default for op in (aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter)),
    *(op.default for op in (aten.resize, aten.resize_as, aten.view_as_complex)),
    aten.view.dtype,
)

# Ops whose result has the same strides whatever their operands have. Most other ops pass their operands' order on.
_DENSE_RESULT = (aten.mm.default, aten.addmm.default, aten.bmm.default)


def _reads_strides(user: Node, operand: Node) -> bool:
    if is_call(user, torch.ops.higher_order.auto_functionalized_v2):
        # This wraps an op that writes in place. It finds a view that is written by its strides within its base.
        bases: Any = user.kwargs["_all_bases"]
        return operand in bases
    # The other side of a subgraph, such as a branch of `torch.cond`, is out of sight and may read anything.
    if isinstance(user.target, HigherOrderOperator) and any(_is_subgraph(node) for node in user.all_input_nodes):
        return True
    if user.op == "output":
        return not internals.is_root_output(user)
    return is_call(user, *_READ_STRIDES) and user.args[0] is operand


def _is_subgraph(node: Node) -> bool:
    return node.op == "get_attr" and isinstance(internals.constant_of(node), GraphModule)


def _has_dense_result(node: Node) -> bool:
    return is_call(node, *_DENSE_RESULT) or getattr(node.target, "namespace", None) == "cpu_ops"


def is_dense(node: Node) -> bool:
    """Whether `node` is contiguous for every value of its symbols."""
    tensor, expected = value(node), 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not equal(size, 1) and not equal(stride, expected):
            return False
        expected *= size
    return True


def strides_matter(node: Node) -> bool:
    """Whether a later op reads the strides of `node`, or of a tensor that may take its strides from `node`."""
    seen, waiting = {node}, [node]
    while waiting:
        operand = waiting.pop()
        for user in operand.users:
            if _reads_strides(user, operand):
                return True
            if user not in seen and not _has_dense_result(user):
                seen.add(user)
                waiting.append(user)
    return False


def is_returned(node: Node) -> bool:
    """Whether the graph returns `node` or a view of it, so that the caller can see its storage."""
    return any(user.op == "output" or (_is_view(user, node) and is_returned(user)) for user in node.users)


def _is_view(user: Node, operand: Node) -> bool:
    makes_views = getattr(user.target, "is_view", False) or is_call(user, aten._unsafe_view.default, operator.getitem)
    return makes_views and user.args[0] is operand
