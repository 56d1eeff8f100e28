"""Recognises an activation by its values.

Each torch release decomposes SiLU and GELU a little differently, and some models write out their own, so no fixed
pattern finds them all. Instead, the elementwise ops that depend on one tensor alone are run on sample points, and the
results are compared with each activation's. Only analytic ops are allowed, which have no kinks or branches that could
hide between the points.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node, map_arg

from cpu_ops._runtime.linear_args import ACTIVATIONS
from inductor_lowerings._fx import internals
from inductor_lowerings._fx.graph import CONVERT, aten, is_call, value

_ANALYTIC = (
    *(op.Tensor for op in (aten.add, aten.sub, aten.mul, aten.div)),
    *(op.default for op in (aten.neg, aten.reciprocal, aten.exp, aten.erf, aten.erfc, aten.tanh, aten.sigmoid)),
    *(op.default for op in (aten.silu, aten.gelu)),
)
_MAX_OPS = 16
_SMOOTH: dict[str, Any] = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": functools.partial(F.gelu, approximate="tanh")}


def _is_elementwise(node: Any, dtype: torch.dtype) -> bool:
    if is_call(node, CONVERT):
        return node.args[1] in (dtype, torch.float32)
    is_power = is_call(node, aten.pow.Tensor_Scalar) and node.args[1] in (2, 3)
    return (is_power or is_call(node, *_ANALYTIC)) and value(node).is_floating_point()


def find_activation(source: Node) -> tuple[int, Any]:
    """Returns the index of the activation that follows `source` and its last node, or (0, None).

    There is no match if any other op reads `source` or an intermediate value of the activation.
    """
    if len(source.users) == 1 and is_call(user := next(iter(source.users)), aten.relu.default):
        return ACTIVATIONS.index("relu"), user

    dtype = value(source).dtype
    with internals.real_tensors():
        points = torch.linspace(-4, 4, 33, dtype=torch.float64, device="cpu").add(0.01).sinh()
        values = {source: points}
        waiting = set(source.users)
        while waiting and len(values) <= _MAX_OPS:
            node: Any = min(waiting)  # Nodes compare by their order in the graph.
            if not _is_elementwise(node, dtype) or not all(operand in values for operand in node.all_input_nodes):
                break
            args = map_arg(node.args, values.__getitem__)
            values[node] = args[0] if node.target is CONVERT else node.target(*args, **node.kwargs)
            waiting.remove(node)
            if not waiting and value(node).dtype == dtype:
                for name, function in _SMOOTH.items():
                    if torch.allclose(values[node], function(points), rtol=1e-8, atol=1e-8):
                        return ACTIVATIONS.index(name), node
            waiting |= set(node.users)
    return 0, None
