"""Fuses the ops that follow a linear op into its epilogue: bias, activation, gate, scale and residual, in that order.

Each rule takes a linear node and its arguments. It returns the node that replaces it, or None if it does not match.
A rule's docstring gives its pattern, in which y is the result of the linear node.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cpu_ops._providers.base import Fusion
from inductor_lowerings._fx.graph import (
    CONVERT,
    arguments,
    aten,
    before_converts,
    equal,
    insert,
    is_call,
    late_number,
    log,
    only_user,
    other_operand,
    replace,
    value,
)
from inductor_lowerings._fx.linear import Linear, is_linear, linears
from inductor_lowerings._fx.strides import is_dense, strides_matter
from inductor_lowerings._passes.activation import find_activation
from inductor_lowerings._passes.norm import form_one_norm


def fuse_epilogues(graph: Graph) -> None:
    # Each round covers the whole graph. A gate can then rely on its up projection having its bias already.
    for rules in (
        [_bias],
        [_activation, _merged_gate, _separate_gate],
        [_scale, _late_scale, _residual, _float32_residual],
    ):
        for node in linears(graph):
            for rule in rules:
                node = rule(node, Linear.of(node)) or node
    for node in linears(graph):
        if len(node.users) > 1 and Linear.of(node).residual is None:
            log.debug("%s: fuses no more, since %s all read it", node.name, ", ".join(map(str, node.users)))


def _is_sum(node: Any) -> bool:
    return is_call(node, aten.add.Tensor) and arguments(node)["alpha"] == 1 and node.args[0] is not node.args[1]


def _is_like(operand: Any, node: Node, shape: Any) -> bool:
    """Whether `operand` has this shape and the dtype of `node`, so that nothing is promoted or broadcast."""
    tensor = value(operand)
    return isinstance(tensor, Tensor) and tensor.dtype == value(node).dtype and equal(tensor.shape, shape)


def _can_be_dense(total: Node) -> bool:
    """A sum may take its strides from the residual, but the fused op's result is always contiguous."""
    return is_dense(total) or not strides_matter(total)


def _bias(node: Node, linear: Linear) -> Node | None:
    """y + bias"""
    user = only_user(node)
    if linear.bias is None and linear.has_nothing_after_bias and _is_sum(user):
        bias = other_operand(user, node)
        if _is_like(bias, node, value(node).shape[-1:]):
            return linear.but(bias=bias).replace(user)
    return None


def _activation(node: Node, linear: Linear) -> Node | None:
    """activation(y)"""
    if not linear.has_nothing_after_bias:
        return None
    activation, last = find_activation(node)
    return linear.but(activation=activation).replace(last) if activation else None


def _half(part: Any, whole: Node) -> int | None:
    """0 if `part` is the first half of the columns of `whole`, 1 if it is the second half, and otherwise None."""
    width, last = value(whole).shape[-1], value(whole).dim() - 1
    if not is_call(part, aten.slice.Tensor, operator.getitem) or not isinstance(value(part), Tensor):
        return None
    if not equal([2 * size for size in value(part).shape[-1:]], [width]):
        return None
    if is_call(part, aten.slice.Tensor):
        cut = arguments(part)
        start = value(cut["start"] or 0)
        if cut["self"] is whole and cut["dim"] in (-1, last) and cut["step"] == 1:
            return 0 if equal(start, 0) else 1 if equal(2 * start, width) else None
    split = part.args[0] if is_call(part, operator.getitem) else None
    if is_call(split, aten.split.Tensor, aten.split_with_sizes.default) and len(value(split)) == 2:
        return part.args[1]
    return None


def _merged_gate(node: Node, linear: Linear) -> Node | None:
    """activation(y[..., :n]) * y[..., n:]"""
    # The halves are two slices of y, or the two results of one split node, which is then y's only user.
    parts = list(only_user(node).users if len(node.users) == 1 else node.users)
    if not linear.has_nothing_after_bias or len(parts) != 2:
        return None
    halves = {_half(part, node): part for part in parts}
    if set(halves) != {0, 1}:
        return None
    activation, last = find_activation(halves[0])
    product = only_user(halves[1])
    if (
        activation
        and is_call(product, aten.mul.Tensor)
        and only_user(last) is product
        and linear.can_fuse(Fusion.MERGED_GATE, node)
    ):
        return linear.but(activation=activation, gated=True).replace(product)
    return None


def _separate_gate(node: Node, linear: Linear) -> Node | None:
    """activation(linear(x, gate)) * linear(x, up)"""
    product = only_user(node)
    if (
        not linear.activation
        or linear.gated
        or not linear.has_nothing_after_gate
        or not is_call(product, aten.mul.Tensor)
    ):
        return None
    partner = other_operand(product, node)
    if not is_linear(partner) or not only_user(partner) or not _is_like(partner, node, value(node).shape):
        return None
    up = Linear.of(partner)
    # One kernel call reads both weights, so they need the same kernels (provider) and format (fusion key).
    same_kind = (up.provider, up.fusion_key) == (linear.provider, linear.fusion_key) and equal(
        value(up.out_features), value(linear.out_features)
    )
    if up.x is linear.x and same_kind and up.has_nothing_after_bias and linear.can_fuse(Fusion.GATE, node):
        return linear.but(gated=True, up=up.weight, up_bias=up.bias).replace(product)
    return None


def _scale(node: Node, linear: Linear) -> Node | None:
    """y * c or y / c, for a constant c."""
    user = only_user(node)
    if (
        not linear.has_nothing_after_gate
        or not is_call(user, aten.mul.Tensor, aten.div.Tensor)
        or user.args[0] is not node
    ):
        return None
    factor = user.args[1]
    # The kernel takes c or 1 / c as a float32. These bounds keep either far from overflow and from denormals.
    if not isinstance(factor, int | float) or not 1e-30 < abs(factor) < 1e30:
        return None
    return linear.but(out_scale=float(factor) if user.target is aten.mul.Tensor else 1 / factor).replace(user)


def _late_scale(node: Node, linear: Linear) -> Node | None:
    """y * c, for a Python float that is known only at run time, which the op takes as `late_scale`."""
    product = only_user(node)
    if not linear.has_nothing_after_gate or not is_call(product, aten.mul.Tensor):
        return None
    factor = late_number(other_operand(product, node))
    return (
        linear.but(late_scale=factor).replace(product) if factor and linear.can_fuse(Fusion.LATE_SCALE, node) else None
    )


def _residual(node: Node, linear: Linear) -> Node | None:
    """y + residual"""
    user = only_user(node)
    if linear.residual is not None or not _is_sum(user) or not _can_be_dense(user):
        return None
    residual = other_operand(user, node)
    if _is_like(residual, node, value(node).shape):
        return linear.but(residual=residual).replace(user)
    log.debug("%s: no residual, since %s has another shape or dtype", node.name, residual)
    return None


def _float32_residual(node: Node, linear: Linear) -> Node | None:
    """y.float() + residual.float(), as in vLLM's fused_add_rms_norm.

    That sum has two readers: a conversion back to the model's dtype, and an RMSNorm. After fusing, the norm reads the
    rounded sum, as it does in Transformers.
    """
    wide = only_user(node)
    if linear.residual is not None or not is_call(wide, CONVERT) or wide.args[1] != torch.float32:
        return None
    total = only_user(wide)
    if not _is_sum(total) or not _can_be_dense(total):
        return None
    residual = before_converts(other_operand(total, wide))
    if not _is_like(residual, node, value(node).shape):
        return None
    rounded = [user for user in total.users if is_call(user, CONVERT) and user.args[1] == value(node).dtype]
    if not form_one_norm(set(total.users) - set(rounded), total):
        log.debug("%s: no residual, since the sum is used in float32", node.name)
        return None
    fused = linear.but(residual=residual).insert(total)
    log.debug("%s: is now %s, with a residual", total.name, fused.name)
    for user in rounded:
        user.replace_all_uses_with(fused)
        user.graph.erase_node(user)
    replace(total, insert(total, CONVERT, fused, torch.float32))
    return fused
