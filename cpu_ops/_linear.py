"""Linear layers with a fused epilogue."""

from typing import Any

import torch
from torch import Tensor

from cpu_ops import _providers
from cpu_ops._library import fake, ops
from cpu_ops._packed_weight import PLAIN, PackedWeight, exported

# An op takes an activation as its index here.
ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")


def linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    out_scale: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) * out_scale + residual`, in float32 and rounded once.

    Args:
        x: [..., K].
        weight: [N, K], plain or packed. Both give the same bits.
        bias: [N].
        activation: None, "relu", "silu", "gelu" or "gelu_tanh".
        gated: The weight is `cat([gate, up])`, and the result `activation(gate part) * up part`, N / 2 wide.
        out_scale: Applied before the residual is added.
        residual: Of the result's shape.
    """
    if activation not in ACTIVATIONS:
        raise ValueError(f"cpu_ops.linear: activation is {activation!r}, but must be one of {ACTIVATIONS}")
    epilogue = (bias, ACTIVATIONS.index(activation), gated, out_scale, residual)
    if torch.compiler.is_exporting():
        return ops.linear.default(x, exported(weight) if isinstance(weight, PackedWeight) else weight, *epilogue)
    if isinstance(weight, PackedWeight):
        op = getattr(ops, _providers.LINEAR_OPS[weight._provider])
        return op.default(x, weight._data, weight._columns, *epilogue)
    if _providers.triton_is_active():
        return ops._triton_linear.default(x, weight, PLAIN, *epilogue)
    return ops.linear.default(x, weight, *epilogue)


@fake("_linear")
def _output(
    x: Tensor,
    weight: Tensor,
    columns: int,
    bias: Tensor | None = None,
    activation: int = 0,
    gated: bool = False,
    out_scale: float = 1.0,
    residual: Tensor | None = None,
    up: Tensor | None = None,
    *norm: Any,
    **options: Any,
) -> Tensor:
    width = weight.shape[0] if columns == PLAIN else columns
    return x.new_empty((*x.shape[:-1], width // 2 if gated and up is None else width))


@fake("linear")
def _(x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _output(x, weight, PLAIN, *args, **kwargs)
