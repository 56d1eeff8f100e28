"""Linear layers with a fused epilogue."""

import zlib
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from cpu_ops._providers import PROVIDERS, for_plain_operands
from cpu_ops._runtime.library import constant_in_graphs, fake, ops
from cpu_ops._runtime.linear_args import ACTIVATIONS, PLAIN, LinearArgs
from cpu_ops._weights.packed_weight import PackedWeight

__all__ = ["ACTIVATIONS", "linear"]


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
    if not isinstance(weight, PackedWeight):
        return for_plain_operands().plain_linear(x, weight, *epilogue)
    format = weight._format
    if torch.compiler.is_exporting():
        return getattr(ops, format.exported_op).default(x, *_exported_operands(weight), *epilogue)
    op = PROVIDERS[format.provider].linear_op
    if torch.compiler.is_compiling():
        return op(x, weight._data, format.out_features, *epilogue, fusion_key=hashed_fusion_key(weight._fusion_key))
    return op(x, weight._data, format.out_features, *epilogue)


@constant_in_graphs
def hashed_fusion_key(fusion_key: str) -> int:
    """Hashes the key that says which weights the compiler may fuse into one gated call.

    The op cannot take the string itself, since Inductor's C++ wrapper passes strings only by calling into Python.
    """
    return zlib.crc32(fusion_key.encode())


@constant_in_graphs
def _exported_operands(weight: PackedWeight) -> tuple[Any, ...]:
    """Unpacks outside the trace, so that the program holds plain values as constants and no ISA's layout."""
    with _disable_current_modes():
        return weight._format.export(weight._data)


@fake("_linear")
@fake("_zentorch_linear")
def _result(*args: Any, **kwargs: Any) -> Tensor:
    call: LinearArgs[Tensor] = LinearArgs(*args, **kwargs)
    n = call.weight.shape[0] if call.out_features == PLAIN else call.out_features
    return call.x.new_empty((*call.x.shape[:-1], n // 2 if call.gated and call.up is None else n))


@fake("_layer_norm")
def _(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape)


@fake("linear")
def _(x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _result(x, weight, PLAIN, *args, **kwargs)
