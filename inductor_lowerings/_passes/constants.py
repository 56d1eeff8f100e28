"""Under freezing: merges the linear ops that share an input, and packs every constant weight, once."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cpu_ops._ops.linear import hashed_fusion_key
from cpu_ops._providers import NATIVE
from cpu_ops._providers.base import Fusion
from cpu_ops._runtime.library import ops
from cpu_ops._runtime.linear_args import PLAIN
from cpu_ops._weights.formats.arrays import ArrayFormat, Codes, Scheme
from cpu_ops._weights.formats.base import Format
from cpu_ops._weights.formats.blocks import BlockFormat
from cpu_ops._weights.packed_weight import PackedWeight, pack
from inductor_lowerings._fx import internals
from inductor_lowerings._fx.graph import arguments, aten, calls, insert, log, replace, value
from inductor_lowerings._fx.linear import Linear, linears
from inductor_lowerings._fx.strides import is_returned, strides_matter
from inductor_lowerings._passes import epilogue, norm

_PACKERS: dict[Any, Callable[..., tuple[Format, Tensor]]] = {
    ops.gguf_linear.default: functools.partial(BlockFormat.pack, dtype=torch.float32),
    ops.quantized_linear.default: lambda *operands: ArrayFormat.pack(Codes(*operands[:3]), Scheme(*operands[3:])),
}


def _is_constant(linear: Linear) -> bool:
    operands = (linear.weight, linear.bias, linear.up, linear.up_bias)
    return linear.out_features == PLAIN and all(node is None or node.op == "get_attr" for node in operands)


def _can_merge(node: Node, linear: Linear) -> bool:
    """After merging, the result is a slice of a wider tensor. Nothing must be able to see that."""
    return linear.has_nothing_after_bias and not is_returned(node) and not strides_matter(node)


def pack_constants(graph: Graph) -> None:
    if _pack_quantized(graph) and internals.patterns_are_wanted():
        epilogue.fuse_epilogues(graph)
        norm.fold_norms(graph)
    by_input: dict[Any, list[Node]] = {}
    for node in linears(graph):
        linear = Linear.of(node)
        if _is_constant(linear):
            key = (linear.x, linear.norm, linear.norm_eps, linear.late_eps) if _can_merge(node, linear) else node
            by_input.setdefault(key, []).append(node)
        elif linear.out_features == PLAIN:
            log.debug("%s: not packed, since its weight or bias is no constant", node.name)

    pack_once = functools.cache(functools.partial(_pack, graph))  # A model may call one layer several times.
    for nodes in by_input.values():
        first = Linear.of(nodes[0])
        pairs = [(linear.weight, linear.bias) for linear in map(Linear.of, nodes)]
        if first.up is None:
            merged = first.but(**pack_once(*pairs))
        elif first.can_fuse(Fusion.MERGED_GATE, nodes[0]):
            merged = first.but(**pack_once(*pairs, (first.up, first.up_bias)), up=None, up_bias=None)
        else:
            up = pack_once((first.up, first.up_bias))
            merged = first.but(**pack_once(*pairs), up=up["weight"], up_bias=up["bias"])
        if len(nodes) == 1:
            merged.replace(nodes[0])
        else:
            _split(merged.insert(nodes[0]), nodes)


def _pack_quantized(graph: Graph) -> bool:
    """Replaces the ops of an exported program, which pack their weights at run time. Returns whether there were any."""

    @functools.cache
    def packed(op: Any, *operands: Any) -> dict[str, Any]:
        with internals.real_tensors():
            values = [internals.constant_of(x) if isinstance(x, Node) else x for x in operands]
            weight = PackedWeight(*_PACKERS[op](*values))
        return {
            "weight": internals.add_constant(graph, weight._data),
            "out_features": weight.shape[0],
            "fusion_key": hashed_fusion_key(weight._fusion_key),
        }

    for node in calls(graph, *_PACKERS):
        x, *operands, bias, activation, gated, out_scale, residual = arguments(node).values()
        if all(operand.op == "get_attr" for operand in operands if isinstance(operand, Node)):
            options = {
                "bias": bias,
                "activation": activation,
                "gated": gated,
                "out_scale": out_scale,
                "residual": residual,
            }
            Linear(x, **packed(node.target, *operands), **options, provider=NATIVE).replace(node)
    return packed.cache_info().currsize > 0


def _pack(graph: Graph, *pairs: tuple[Node, Node | None]) -> dict[str, Any]:
    """Concatenates (weight, bias) pairs along N and packs them. Returns the arguments that replace the plain ones."""
    with internals.real_tensors():
        weights = [internals.constant_of(weight) for weight, _ in pairs]
        packed = pack(torch.cat(weights) if len(weights) > 1 else weights[0], for_linear_only=True)
        biases = [
            weight.new_zeros(len(weight)) if bias is None else internals.constant_of(bias)
            for weight, (_, bias) in zip(weights, pairs, strict=True)
        ]
        bias = torch.cat(biases) if any(bias for _, bias in pairs) else None
    return {
        "provider": packed._format.provider,
        "weight": internals.add_constant(graph, packed._data),
        "out_features": packed.shape[0],
        "bias": None if bias is None else internals.add_constant(graph, bias),
    }


def _split(merged: Node, nodes: list[Node]) -> None:
    """Replaces each of `nodes` with its columns of the merged op's result."""
    log.debug("%s: merges %s", merged.name, ", ".join(map(str, nodes)))
    start = 0
    for node in nodes:
        end = start + value(node).shape[-1]
        replace(node, insert(node, aten.slice.Tensor, merged, -1, start, end))
        start = end
