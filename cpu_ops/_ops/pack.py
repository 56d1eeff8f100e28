"""The public functions that make a `PackedWeight`, and the fakes of the ops that pack and unpack."""

from typing import Any

import torch
from torch import Tensor

from cpu_ops._runtime.forks import serial_after_fork
from cpu_ops._runtime.library import fake
from cpu_ops._weights.formats.quantized import ACTIVATION_TYPES, Codes, QuantizedFormat, Scheme
from cpu_ops._weights.packed_weight import PackedWeight, pack


def pack_weight(weight: Tensor, *, compress: bool | None = None) -> PackedWeight:
    """Copies a weight [N, K] into the layout of the active ISA, or of the active provider.

    `compress` holds bfloat16 in 12 bits, and changes no result. By default `CPU_OPS_COMPRESS` decides.
    """
    if not isinstance(weight, Tensor):
        raise TypeError(f"cpu_ops.pack_weight: weight is a {type(weight).__name__}, but must be a Tensor")
    if not isinstance(compress, bool | None):
        raise TypeError(f"cpu_ops.pack_weight: compress is {compress!r}, but must be True, False or None")
    return pack(weight, compress=compress)


@fake("_pack_weight", returns_floats=False)
@fake("_pack_quantized", returns_floats=False)
def _(weight: Tensor, *args: Any) -> Tensor:
    # The size of the buffer depends on the ISA and, with compression, on the values.
    return weight.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8)


@fake("_unpack_rows", returns_floats=False)
def _(weight: Tensor, rows: Tensor, in_features: int, dtype: torch.dtype) -> Tensor:
    return weight.new_empty((rows.shape[0], in_features), dtype=dtype)


def pack_quantized(
    values: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int,
    block: tuple[int, int] | None = None,
    activations: str = "float",
    input_scale: float | Tensor | None = None,
    input_zero_point: int | Tensor | None = None,
) -> PackedWeight:
    """Packs the weight `(values - zero_points) * scales`, for `linear` on inputs of any float dtype.

    Args:
        values: [N, K]: int8 that holds signed integers of `bits`, or float8_e4m3fn.
        scales: [ceil(N / bn), ceil(K / bk)]. They are kept in their own dtype.
        zero_points: Integers in the range of `values`, in the shape of `scales`.
        bits: 4 or 8.
        block: (bn, bk), the elements that share a scale: (1, K) by default. bk spans K, or is a multiple of 32.
        activations: "float", or "int8" or "int8_asymmetric" to quantise each row of x before the GEMM.
        input_scale: A static scale for x. By default each row gets a scale of its own.
        input_zero_point: Goes with `input_scale`, for "int8_asymmetric".
    """
    for name, tensor in (("values", values), ("scales", scales), ("zero_points", zero_points)):
        if not isinstance(tensor, Tensor) and not (name == "zero_points" and tensor is None):
            raise TypeError(f"cpu_ops.pack_quantized: {name} is a {type(tensor).__name__}, but must be a Tensor")
    if values.dim() != 2:
        raise _refusal(f"values has shape {list(values.shape)}, but must be [N, K]")
    if activations not in ACTIVATION_TYPES:
        raise _refusal(f"activations is {activations!r}, but must be one of {ACTIVATION_TYPES}")
    n, k = values.shape
    block = (1, max(k, 1)) if block is None else block
    if len(block) != 2 or min(block) < 1:
        raise _refusal(f"block is {block}, but must be two positive sizes")
    shape = [-(-n // block[0]), -(-k // block[1])]

    def per_row(name: str, tensor: Tensor) -> Tensor:
        """Repeats a block's entry for each of its rows, since the op takes [N, groups]."""
        if list(tensor.shape) != shape and not (k == 0 and list(tensor.shape) == [shape[0], 1]):
            raise _refusal(f"{name} has shape {list(tensor.shape)}, but must be {shape} for blocks of {tuple(block)}")
        return tensor.detach()[torch.arange(n, device="cpu") // block[0], : shape[1]]

    with serial_after_fork():
        if zero_points is not None:
            zero_points = per_row("zero_points", _as_int8(zero_points))
        codes = Codes(values.detach(), per_row("scales", scales), zero_points)
    scale = None if input_scale is None else float(input_scale)
    zero = 0 if input_zero_point is None else int(input_zero_point)
    scheme = Scheme(bits, block[1], ACTIVATION_TYPES.index(activations), scale, zero)
    return PackedWeight(*QuantizedFormat.pack(codes, scheme))


def _refusal(reason: str) -> ValueError:
    return ValueError(f"cpu_ops.pack_quantized: {reason}")


def _as_int8(zero_points: Tensor) -> Tensor:
    if zero_points.dtype == torch.int8:
        return zero_points
    if zero_points.is_floating_point() or not torch.equal(zero_points.to(torch.int8).long(), zero_points.long()):
        raise _refusal(f"zero_points is {zero_points.dtype}, but must hold integers from -128 to 127")
    return zero_points.to(torch.int8)
