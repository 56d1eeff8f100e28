"""The public functions that make a `PackedWeight`, and the fakes of the ops that pack and unpack."""

from typing import Any

import torch
from torch import Tensor

from cpu_ops._runtime.forks import serial_after_fork
from cpu_ops._runtime.library import fake
from cpu_ops._weights import recipes
from cpu_ops._weights.formats.arrays import ACTIVATION_TYPES, ArrayFormat, Codes, Scheme
from cpu_ops._weights.formats.blocks import BlockFormat, block_of
from cpu_ops._weights.packed_weight import PackedWeight, pack

_BLOCK_ACTIVATIONS = ("float", "int8_grouped")


def pack_weight(weight: Tensor, *, compress: bool | None = None, quantize: str | None = None) -> PackedWeight:
    """Copies a weight [N, K] into the layout of the active ISA, or of the active provider.

    `compress` holds bfloat16 in 12 bits, and changes no result. By default `CPU_OPS_COMPRESS` decides.
    `quantize` is "int12", "int8" or "int4". It rounds the weight to that many bits, and then x to 16 bits or to 8.
    """
    if not isinstance(weight, Tensor):
        raise TypeError(f"cpu_ops.pack_weight: weight is a {type(weight).__name__}, but must be a Tensor")
    if not isinstance(compress, bool | None):
        raise TypeError(f"cpu_ops.pack_weight: compress is {compress!r}, but must be True, False or None")
    recipes.check("pack_weight", quantize)
    if quantize is None:
        return pack(weight, compress=compress)
    if compress:
        raise ValueError(
            "cpu_ops.pack_weight: compress is True, but only a weight that is not quantised can be compressed"
        )
    return PackedWeight(*BlockFormat.quantize(weight, recipes.TYPES[quantize]))


@fake("_pack_weight", returns_floats=False)
@fake("_pack_quantized", returns_floats=False)
@fake("_pack_gguf", returns_floats=False)
@fake("_quantize_weight", returns_floats=False)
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
        activations: "float", or else how x is quantised before the GEMM: "int8" or "int8_asymmetric" with a scale for
            each row, or "int8_grouped" with one for each 32 of a row.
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
    return PackedWeight(*ArrayFormat.pack(codes, scheme))


def pack_gguf(blocks: Tensor, type_name: str, *, activations: str = "float") -> PackedWeight:
    """Packs a quantised tensor of a GGUF file without loss, for `linear` on inputs of any float dtype.

    Args:
        blocks: uint8 [N, bytes of a row], as in the file.
        type_name: GGUF's name of the type, such as "Q4_K".
        activations: "float", or "int8_grouped" to quantise each 32 of a row of x before the GEMM.
    """
    if not isinstance(blocks, Tensor):
        raise TypeError(f"cpu_ops.pack_gguf: blocks is a {type(blocks).__name__}, but must be a Tensor")
    if not isinstance(type_name, str):
        raise TypeError(f"cpu_ops.pack_gguf: type_name is a {type(type_name).__name__}, but must be a str")
    if activations not in _BLOCK_ACTIVATIONS:
        raise ValueError(f"cpu_ops.pack_gguf: activations is {activations!r}, but must be one of {_BLOCK_ACTIVATIONS}")
    return pack_blocks(blocks, type_name, int8_activations=activations != "float")


def pack_blocks(
    blocks: Tensor,
    type_name: str,
    *,
    int8_activations: bool,
    in_features: int | None = None,
    row_scales: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> PackedWeight:
    """As `pack_gguf`, with the options of `BlockFormat` for our own callers."""
    weights, size = block_of(type_name)
    if blocks.dim() != 2 or blocks.shape[1] % size != 0:
        raise ValueError(
            f"cpu_ops.pack_gguf: blocks has shape {list(blocks.shape)}, "
            f"but must be [N, a multiple of {size}] for {type_name}"
        )
    k = blocks.shape[1] // size * weights if in_features is None else in_features
    return PackedWeight(*BlockFormat.pack(blocks, row_scales, type_name, k, int8_activations, dtype))


def _refusal(reason: str) -> ValueError:
    return ValueError(f"cpu_ops.pack_quantized: {reason}")


def _as_int8(zero_points: Tensor) -> Tensor:
    if zero_points.dtype == torch.int8:
        return zero_points
    if zero_points.is_floating_point() or not torch.equal(zero_points.to(torch.int8).long(), zero_points.long()):
        raise _refusal(f"zero_points is {zero_points.dtype}, but must hold integers from -128 to 127")
    return zero_points.to(torch.int8)
