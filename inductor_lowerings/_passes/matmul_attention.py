"""Replaces attention that is written out: softmax(q @ k.T * scale + biases, masked) @ v.

The biases, such as T5's for relative positions, and the masks are summed into the one mask that our op takes.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cpu_ops._ops.attention import MAX_HEAD_SIZE
from cpu_ops._runtime.library import ops
from inductor_lowerings._fx.graph import (
    CONVERT,
    RESHAPES,
    arguments,
    aten,
    calls,
    equal,
    insert,
    is_call,
    log,
    replace,
    reshape,
    sizes_of,
    value,
    why_not_ours,
)
from inductor_lowerings._fx.strides import strides_matter
from inductor_lowerings._passes.attention import constant_number, without_repeats

# Filling a score with this much or less is the same as adding it, since float32 then has no digits left for the score.
_MASKED = -9e8


@dataclass
class _Scores:
    """product * scale + each of `biases`, and then masked."""

    product: Node
    scale: float = 1.0
    biases: list[Node] = field(default_factory=list)
    fills: list[tuple[Node, float, float]] = field(default_factory=list)  # What to add where a mask is true, and false.


def replace_matmul_attention(graph: Graph) -> None:
    for node in calls(graph, aten.bmm.default):
        logits = _before_softmax(_unflattened(node.args[0], CONVERT))
        scores = logits and _scores(logits)
        if not scores:
            continue
        query, key, values = (_unflattened(x) for x in (*scores.product.args, node.args[1]))
        if reason := _why_not(node, scores, value(logits).shape, query, key, values):
            log.debug("%s: left to Inductor, since %s", node.name, reason)
            continue
        key, values = without_repeats(_transposed(node, key), values)
        new = insert(node, ops.attention.default, query, key, values, _mask(node, scores), False, scores.scale, True)
        log.debug("%s: is now %s, from matmuls", node.name, new.name)
        for view in list(node.users):
            if is_call(view, *RESHAPES) and equal(value(view).shape, value(new).shape):
                replace(view, new)
        if not node._erased:
            replace(node, reshape(node, new, sizes_of(node, scores.product.args[0])))


def _unflattened(operand: Any, *also: Any) -> Any:
    """An operand of bmm as it was before `matmul` flattened its batch. It skips copies, and the ops in `also`."""
    if is_call(operand, *RESHAPES) and equal(value(operand.args[0]).shape[-2:], value(operand).shape[-2:]):
        operand = operand.args[0]
    while is_call(operand, aten.clone.default, aten.expand.default, *also):
        if not equal(value(operand.args[0]).shape, value(operand).shape):
            break
        operand = operand.args[0]
    return operand


def _reduces_last_axis(node: Any, op: Any, operand: Any) -> bool:
    if not is_call(node, op) or node.args[0] is not operand:
        return False
    call = arguments(node)
    return call["keepdim"] and list(call["dim"] or ()) in ([-1], [value(operand).dim() - 1])


def _before_softmax(node: Any) -> Node | None:
    """Matches e / sum(e), where e = exp(x - max(x)). Returns x."""
    if not is_call(node, aten.div.Tensor) or not is_call(exp := node.args[0], aten.exp.default):
        return None
    shifted = exp.args[0]
    # For a scaled x, Inductor has added a second form of the difference, which it takes for rows that are finite.
    if is_call(shifted, aten.where.self) and _is_test_for_finite_rows(shifted.args[0]):
        shifted = shifted.args[2]
    if not _reduces_last_axis(node.args[1], aten.sum.dim_IntList, exp) or not is_call(shifted, aten.sub.Tensor):
        return None
    x, largest = shifted.args
    return x if not shifted.kwargs and _reduces_last_axis(largest, aten.amax.default, x) else None


def _is_test_for_finite_rows(node: Any) -> bool:
    """Matches not any(not isfinite(x)), where isfinite(x) is (x == x) * (abs(x) != inf)."""
    for ops_here in ((aten.logical_not.default,), (aten.any.dim, aten.any.dims), (aten.logical_not.default,)):
        if not is_call(node, *ops_here):
            return False
        node = node.args[0]
    differs: Any = node.args[1] if is_call(node, aten.mul.Tensor) else None
    return is_call(differs, aten.ne.Scalar) and differs.args[1] == math.inf


def _scores(node: Any) -> _Scores | None:
    if is_call(node, aten.bmm.default):
        return _Scores(node)
    if not isinstance(node, Node) or not isinstance(value(node), Tensor) or not node.args:
        return None

    def inner(operand: Any) -> _Scores | None:
        is_as_large = isinstance(value(operand), Tensor) and equal(value(operand).shape, value(node).shape)
        return _scores(operand) if is_as_large else None

    operands: Any = node.args
    first, *others = operands
    if is_call(node, *RESHAPES) and is_call(first, aten.bmm.default):
        return _Scores(first) if equal(value(node).shape[-2:], value(first).shape[-2:]) else None
    if is_call(node, CONVERT, aten.clone.default) and value(node).is_floating_point():
        return inner(first)
    if is_call(node, aten.mul.Tensor, aten.div.Tensor) and (factor := _factor(node, others[0])):
        scores = inner(first)
        if scores and not scores.biases and not scores.fills:
            scores.scale *= factor
            return scores
    if is_call(node, aten.add.Tensor) and not node.kwargs and isinstance(value(others[0]), Tensor):
        for term, bias in (operands, operands[::-1]):
            if scores := inner(term):
                scores.biases.append(bias)
                return scores
    if is_call(node, aten.where.self):
        for term, fill in (others, others[::-1]):
            number = constant_number(fill)
            if isinstance(number, float) and number <= _MASKED and (scores := inner(term)):
                scores.fills.append((first, 0.0, number) if term is others[0] else (first, number, 0.0))
                return scores
    return None


def _factor(node: Node, operand: Any) -> float | None:
    number = operand if isinstance(operand, int | float) else constant_number(operand)
    if not isinstance(number, int | float) or not 1e-30 < number < 1e30:
        return None
    return float(number) if node.target is aten.mul.Tensor else 1 / number


def _why_not(node: Node, scores: _Scores, shape: Any, *operands: Node) -> str | None:
    query, key, values = (value(x).shape for x in operands)
    if not all(equal(x[:-2], shape[:-2]) for x in (query, key, values)):
        return "its operands and its scores have their batch in different shapes"
    if not equal(query[-1], values[-1]) or not 0 < query[-1] <= MAX_HEAD_SIZE:
        return f"its heads are larger than {MAX_HEAD_SIZE}, or values differ from keys in shape"
    seen, waiting = {node}, [scores.product]
    while waiting:
        users = waiting.pop().users.keys() - seen
        if any(user > node for user in users):  # Nodes compare by their order in the graph.
            return "its scores or weights are used elsewhere too"
        seen |= users
        waiting += users
    if seen & {*scores.biases, *(mask for mask, *_ in scores.fills)}:
        return "its mask depends on its scores"
    return "a later op reads the strides of its result" if strides_matter(node) else why_not_ours(*operands)


def _transposed(before: Node, key: Any) -> Node:
    *batch, rows, columns = range(value(key).dim())
    swap = [*batch, columns, rows]
    is_swap = is_call(key, aten.permute.default) and [axis % len(swap) for axis in key.args[1]] == swap
    return key.args[0] if is_swap else insert(before, aten.permute.default, key, swap)


def _mask(before: Node, scores: _Scores) -> Node | None:
    def constant(number: float) -> Node:
        return insert(before, aten.full.default, [], number, dtype=torch.float32, device=torch.device("cpu"))

    def as_float32(bias: Node) -> Node:
        return bias if value(bias).dtype == torch.float32 else insert(before, CONVERT, bias, torch.float32)

    if not scores.fills and [value(bias).dtype for bias in scores.biases] == [value(before).dtype]:
        return scores.biases[0]
    terms = [as_float32(bias) for bias in scores.biases]
    terms += [insert(before, aten.where.self, mask, *map(constant, numbers)) for mask, *numbers in scores.fills]
    return functools.reduce(functools.partial(insert, before, aten.add.Tensor), terms) if terms else None
