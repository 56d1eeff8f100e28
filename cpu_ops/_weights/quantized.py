"""Quantised weights: packing them, and the op that an exported program has for them."""

import weakref
from typing import Any

import torch
from torch import Tensor

from cpu_ops._runtime.library import FAKES, define, ops
from cpu_ops._weights.codes import INPUTS, Codes, Scheme
from cpu_ops._weights.packed_weight import PackedWeight, pack_codes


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
        block: (bn, bk), which shares a scale: (1, K) by default. bk spans K, or is a multiple of 32.
        activations: "float", or "int8" or "int8_asymmetric" to round each row of x before the product.
        input_scale: One scale for that rounding, in place of each row's own.
        input_zero_point: Goes with `input_scale`, for "int8_asymmetric".
    """
    for name, tensor in (("values", values), ("scales", scales), ("zero_points", zero_points)):
        if not isinstance(tensor, Tensor) and not (name == "zero_points" and tensor is None):
            raise TypeError(f"cpu_ops.pack_quantized: {name} is a {type(tensor).__name__}, but must be a Tensor")
    if values.dim() != 2:
        raise _refusal(f"values has shape {list(values.shape)}, but must be [N, K]")
    if activations not in INPUTS:
        raise _refusal(f"activations is {activations!r}, but must be one of {INPUTS}")
    columns, depth = values.shape
    block = (1, max(depth, 1)) if block is None else block
    if len(block) != 2 or min(block) < 1:
        raise _refusal(f"block is {block}, but must be two positive sizes")
    shape = [-(-columns // block[0]), -(-depth // block[1])]

    def by_column(name: str, tensor: Tensor) -> Tensor:
        if list(tensor.shape) != shape and not (depth == 0 and list(tensor.shape) == [shape[0], 1]):
            raise _refusal(f"{name} has shape {list(tensor.shape)}, but must be {shape} for blocks of {tuple(block)}")
        return tensor.detach()[torch.arange(columns, device="cpu") // block[0], : shape[1]]

    if zero_points is not None:
        zero_points = by_column("zero_points", _as_int8(zero_points))
    scale = None if input_scale is None else float(input_scale)
    zero = 0 if input_zero_point is None else int(input_zero_point)
    scheme = Scheme(bits, block[1], INPUTS.index(activations), scale, zero)
    return pack_codes(Codes(values.detach(), by_column("scales", scales), zero_points), scheme)


def _refusal(reason: str) -> ValueError:
    return ValueError(f"cpu_ops.pack_quantized: {reason}")


def _as_int8(zero_points: Tensor) -> Tensor:
    if zero_points.dtype == torch.int8:
        return zero_points
    if zero_points.is_floating_point() or not torch.equal(zero_points.to(torch.int8).long(), zero_points.long()):
        raise _refusal(f"zero_points is {zero_points.dtype}, but must hold integers from -128 to 127")
    return zero_points.to(torch.int8)


# For each storage of values: what was packed from it, and the result.
_packed: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, tuple[Any, Tensor]]] = weakref.WeakKeyDictionary()


def _quantized_output(x: Tensor, values: Tensor, scales: Tensor, zero_points: Tensor | None, *args: Any) -> Tensor:
    return FAKES["linear"](x, values, *args[len(Scheme._fields) :])


@define(
    "quantized_linear",
    "(Tensor x, Tensor values, Tensor scales, Tensor? zero_points, int bits, int group, int activations, "
    "float? input_scale, int input_zero_point, Tensor? bias=None, int activation=0, bool gated=False, "
    "float out_scale=1.0, Tensor? residual=None) -> Tensor",
    _quantized_output,
)
def _quantized_linear(x: Tensor, values: Tensor, scales: Tensor, zero_points: Tensor | None, *args: Any) -> Tensor:
    """Packs on the first call, and again only if an operand has changed."""
    scheme, epilogue = args[: len(Scheme._fields)], args[len(Scheme._fields) :]
    tensors = [tensor for tensor in (values, scales, zero_points) if tensor is not None]
    place = (scheme, *((t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors))
    # The storages are kept, so that no other tensor can take an address. An inference tensor counts no changes.
    state = (ops._active_isa(), *(None if t.is_inference() else t._version for t in tensors))
    entries = _packed.setdefault(values.untyped_storage(), {})
    if place not in entries or entries[place][0][0] != state:
        data = ops._pack_quantized.default(values, scales, zero_points, *scheme)
        entries.clear()
        entries[place] = ((state, [tensor.untyped_storage() for tensor in tensors[1:]]), data)
    return ops._linear.default(x, entries[place][1], values.shape[0], *epilogue)
