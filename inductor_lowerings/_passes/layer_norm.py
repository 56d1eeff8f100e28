"""Replaces LayerNorm with our op, which norm.py then folds into linear ops where it can.

Inductor's own loop keeps Welford's running mean and variance, which costs a division for each vector.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from cpu_ops._runtime.library import ops
from inductor_lowerings._fx.graph import (
    CONVERT,
    arguments,
    aten,
    before_converts,
    calls,
    equal,
    insert,
    is_call,
    log,
    only_user,
    other_operand,
    replace,
    value,
    why_not_ours,
)
from inductor_lowerings._fx.strides import is_dense, strides_matter


def replace_layer_norms(graph: Graph) -> None:
    for moments in calls(graph, aten.var_mean.correction):
        if match := _normalized(moments):
            _replace(before_converts(moments.args[0]), *match)


def _normalized(moments: Node) -> tuple[Node, float] | None:
    """Matches (x - mean) * rsqrt(variance + eps) along the last axis. Returns that product, and eps."""
    x, axes, correction, keepdim = arguments(moments).values()
    if correction != 0 or not keepdim or list(axes or ()) not in ([-1], [value(x).dim() - 1]):
        return None
    readers: Any = {part.args[1]: only_user(part) for part in moments.users if is_call(part, operator.getitem)}
    total, centered = readers.get(0), readers.get(1)
    if not is_call(total, aten.add.Tensor) or not is_call(centered, aten.sub.Tensor):
        return None
    if total.kwargs or centered.kwargs or before_converts(centered.args[0]) is not before_converts(x):
        return None
    eps, inverse, product = total.args[1], only_user(total), only_user(centered)
    is_match = is_call(inverse, aten.rsqrt.default) and is_call(product, aten.mul.Tensor) and inverse in product.args
    return (product, eps) if is_match and isinstance(eps, float) else None


def _replace(x: Node, normalized: Node, eps: float) -> None:
    def then(node: Node, op: Any) -> tuple[Node, Node | None]:
        """Matches op(node, a vector as wide as x)."""
        user = only_user(node)
        vector = before_converts(other_operand(user, node)) if is_call(user, op) and not user.kwargs else None
        fits = vector is not None and not why_not_ours(x, vector) and equal(value(vector).shape, value(x).shape[-1:])
        return (user, vector) if fits else (node, None)

    scaled, weight = then(normalized, aten.mul.Tensor)
    last, bias = then(scaled, aten.add.Tensor)
    if value(x).dtype != torch.float32 and is_call(only_user(last), CONVERT):
        last = only_user(last)
    if weight is None or value(last).dtype != value(x).dtype:
        log.debug("%s: left to Inductor, since it has no weight, or mixes dtypes", last.name)
    elif not is_dense(last) and strides_matter(last):
        log.debug("%s: left to Inductor, since a later op reads its strides", last.name)
    else:
        new = insert(last, ops._layer_norm.default, x, weight, bias, eps)
        new.meta["val"] = value(last)  # Later views were traced with these strides. See attention.py.
        replace(last, new)
