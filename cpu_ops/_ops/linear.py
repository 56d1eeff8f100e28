"""Linear layers with a fused epilogue."""

import zlib
from typing import Any

import torch
from torch import Tensor

from cpu_ops import _providers
from cpu_ops._runtime.library import constant_in_graphs, fake, ops
from cpu_ops._weights.packed_weight import PLAIN, PackedWeight, exported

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
    if isinstance(weight, PackedWeight):
        return _exported(x, weight, *epilogue) if torch.compiler.is_exporting() else _packed(x, weight, *epilogue)
    if not torch.compiler.is_exporting() and _providers.triton_is_active():
        return ops._triton_linear.default(x, weight, PLAIN, *epilogue)
    return ops.linear.default(x, weight, *epilogue)


def _packed(x: Tensor, weight: PackedWeight, *epilogue: Any) -> Tensor:
    op = getattr(ops, _providers.LINEAR_OPS[weight._provider]).default
    if weight._kind and torch.compiler.is_compiling():
        return op(x, weight._data, weight._columns, *epilogue, fusion_key=_number(weight._kind))
    return op(x, weight._data, weight._columns, *epilogue)


@constant_in_graphs
def _number(kind: str) -> int:
    return zlib.crc32(kind.encode())


def _exported(x: Tensor, weight: PackedWeight, *epilogue: Any) -> Tensor:
    if weight._scheme is None:
        return ops.linear.default(x, exported(weight), *epilogue)
    codes = [exported(weight, part) for part in range(3)]
    return ops.quantized_linear.default(x, *codes, *weight._scheme, *epilogue)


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
