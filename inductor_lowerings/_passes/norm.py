"""Folds RMSNorm and LayerNorm into the linear ops that read it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cpu_ops._providers.base import Fusion
from cpu_ops._runtime.library import ops
from inductor_lowerings._fx.graph import (
    CONVERT,
    arguments,
    aten,
    before_converts,
    equal,
    is_call,
    late_number,
    log,
    value,
)
from inductor_lowerings._fx.linear import Linear, is_linear, linears


def _unscaled_norm(node: Any) -> tuple[Any, Any, Any] | None:
    """Matches x * rsqrt(mean(x ** 2, -1) + eps). Returns x, the square and eps."""
    if not is_call(node, aten.mul.Tensor):
        return None
    x, inverse = node.args if is_call(node.args[1], aten.rsqrt.default) else reversed(node.args)
    if not isinstance(value(x), Tensor) or not is_call(inverse, aten.rsqrt.default):
        return None
    total = inverse.args[0]
    if not is_call(total, aten.add.Tensor, aten.add.Scalar):
        return None
    mean, eps, alpha = arguments(total).values()
    if alpha != 1 or not is_call(mean, aten.mean.dim):
        return None
    square, axes, keepdim, _ = arguments(mean).values()
    if not keepdim or list(axes or ()) not in ([-1], [value(x).dim() - 1]):
        return None
    if is_call(square, aten.pow.Tensor_Scalar) and square.args[1] == 2:
        return (x, square, eps) if before_converts(square.args[0]) is before_converts(x) else None
    return None


def form_one_norm(users: set[Node], x: Node) -> bool:
    """Whether these users of x are just the square and the product of one RMSNorm. It is true if there are none."""
    return not users or any(
        (match := _unscaled_norm(user)) and match[0] is x and users == {user, match[1]} for user in users
    )


def match_norm(node: Any) -> dict[str, Any] | None:
    """Matches a whole RMSNorm, with or without dtype conversions inside. Returns the linear op's arguments for it."""
    dtype, row_shape = value(node).dtype, value(node).shape[-1:]

    def unrounded(operand: Any) -> Any:
        while is_call(operand, CONVERT) and operand.args[1] in (dtype, torch.float32):
            operand = operand.args[0]
        return operand

    product = unrounded(node)
    if not is_call(product, aten.mul.Tensor):
        return None
    for normed, weight in (product.args, product.args[::-1]):
        if match := _unscaled_norm(unrounded(normed)):
            x, weight, eps = before_converts(match[0]), before_converts(weight), match[2]
            eps = {"norm_eps": eps} if isinstance(eps, float) else {"late_eps": late_number(eps)}
            fits = (
                isinstance(value(weight), Tensor) and equal(value(weight).shape, row_shape) and None not in eps.values()
            )
            if fits and value(x).dtype == value(weight).dtype == dtype and equal(value(x).shape, value(node).shape):
                return {"x": x, "norm": weight, **eps}
            log.debug("%s: not folded, since its input or weight has another dtype, or eps is no number", node.name)
    return None


def _match_layer_norm(node: Any) -> dict[str, Any] | None:
    if not is_call(node, ops._layer_norm.default):
        return None
    return dict(zip(("x", "norm", "norm_bias", "norm_eps"), node.args, strict=True), norm_centers=True)


def _can_absorb(user: Node, normed: Node) -> bool:
    """Whether `user` is a linear op that reads `normed` as x alone, and that can compute the norm itself."""
    if not is_linear(user):
        return False
    linear = Linear.of(user)
    return (
        linear.x is normed
        and user.args.count(normed) == 1
        and linear.norm is None
        and linear.can_fuse(Fusion.NORM, user)
    )


def fold_norms(graph: Graph) -> None:
    for normed in dict.fromkeys(Linear.of(node).x for node in linears(graph)):
        if normed._erased or not (norm := _match_layer_norm(normed) or match_norm(normed)):
            continue
        if not all(_can_absorb(user, normed) for user in normed.users):
            log.debug("%s: not folded, since more than linear ops read it", normed.name)
            continue
        for user in list(normed.users):
            Linear.of(user).but(**norm).replace(user)
