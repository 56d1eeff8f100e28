"""Replaces a patch embedding with a linear op. It is a convolution whose windows lie side by side."""

import math

from torch.fx import Graph, Node

from cpu_ops import _providers
from inductor_lowerings._fx.graph import arguments, aten, calls, insert, log, replace, sizes_of, value, why_not_ours
from inductor_lowerings._fx.linear import Linear
from inductor_lowerings._fx.strides import strides_matter


def replace_patch_embeddings(graph: Graph) -> None:
    for node in calls(graph, aten.convolution.default):
        if reason := _why_not(node):
            log.debug("%s: left to Inductor, since %s", node.name, reason)
        else:
            _replace(node)


def _why_not(node: Node) -> str | None:
    call = arguments(node)
    shape = value(call["weight"]).shape
    if not all(isinstance(size, int) for size in shape):
        return "its weight has a dynamic shape"
    # With a window of one pixel, moving the channels last and back would cost more than our GEMM gains.
    if list(shape[2:]) != list(call["stride"]) or math.prod(shape[2:]) == 1 or any(call["padding"]):
        return "it is no patch embedding"
    if call["transposed"] or call["groups"] != 1 or set(call["dilation"]) != {1}:
        return "it is transposed, grouped or dilated"
    if strides_matter(node):
        return "a later op reads the strides of its result"
    return why_not_ours(node, *(x for x in node.args[:3] if x is not None))


def _replace(node: Node) -> None:
    """In two dimensions: [B, C, H, W] -> [B, C, h, w, p, q] -> [B, h, w, C * p * q] -> [B, h, w, N] -> [B, N, h, w]."""
    x, weight, bias = node.args[:3]
    n, channels, *window = value(weight).shape
    k, axes = channels * math.prod(window), range(2, 2 + len(window))
    for axis, size in zip(axes, window, strict=True):
        x = insert(node, aten.unfold.default, x, axis, size, size)
    x = insert(node, aten.permute.default, x, [0, *axes, 1, *(axis + len(axes) for axis in axes)])
    rows = insert(node, aten.reshape.default, x, [*sizes_of(node, x)[: 1 + len(axes)], k])
    matrix = insert(node, aten.reshape.default, weight, [n, k])
    y = Linear(rows, matrix, bias=bias, provider=_providers.for_plain_operands().name).insert(node)
    new = insert(node, aten.permute.default, y, [0, 1 + len(axes), *range(1, 1 + len(axes))])
    new.meta["val"] = value(node)  # Later views were traced with these strides. See attention.py.
    replace(node, new)
