"""Weights in the order in which the kernels read them."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from cpu_ops import _providers
from cpu_ops._runtime import settings as _settings
from cpu_ops._runtime.library import FLOAT_DTYPES, active_isa, constant_in_graphs, fake, ops
from cpu_ops._weights import codes as _codes
from cpu_ops._weights.codes import Codes, Scheme

_FLOAT_FORMAT, _QUANTIZED_FORMAT = 1, 2

# What an op takes for `columns` if its weight is not packed.
PLAIN = -1

# Where compression was measured to speed up decoding.
_COMPRESSING_ISAS = ("avx2", "avx512", "avx512_vnni", "avx512_bf16")


class PackedWeight:
    """A weight [N, K] for `linear`, from `pack_weight` or `pack_quantized`.

    A pickle holds plain values, and packs them on load.
    """

    # Of a quantised weight.
    _scheme: Scheme | None = None
    _blanks: Codes
    _kind = ""  # Weights of one kind can share a gated call.

    def __init__(self, data: Tensor, columns: int, depth: int, dtype: torch.dtype, provider: str) -> None:
        self._provider = provider
        self._data = data
        self._columns = columns
        self._depth = depth
        self._dtype = dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._columns, self._depth))

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return self._data.numel() * self._data.element_size()

    def unpack(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight as it was given, or dequantised. By default that is in the dtype of its scales."""
        if self._scheme is not None:
            return self._codes().dequantized(self._scheme.group, dtype or self._dtype)
        return self._rows(torch.arange(self._columns, device="cpu")).to(dtype or self._dtype)

    def _with_data(self, data: Tensor) -> "PackedWeight":
        """The same weight, read from `data`, which must be a copy of its buffer."""
        twin = object.__new__(PackedWeight)
        vars(twin).update(vars(self), _data=data)
        return twin

    @property
    def _quantizes_activations(self) -> bool:
        return self._scheme is not None and self._scheme.activations != 0

    def _signature(self) -> str:
        """Describes everything about this weight that a compiled graph may hold as a constant."""
        return repr((self._provider, self.shape, self._dtype, self._scheme, self._kind, self._data.shape))

    def _codes(self) -> Codes:
        return _codes.unpack(self._data, self._blanks)

    def _rows(self, indices: Tensor) -> Tensor:
        if self._provider != "native":  # The last rows are the plain values.
            return torch.embedding(self._data[len(self._data) - self._columns :], indices)
        return ops._unpack_rows.default(self._data, indices, self._depth, self._dtype)

    def __repr__(self) -> str:
        bits = "" if self._scheme is None else f", bits={self._scheme.bits}"
        return f"PackedWeight(shape={list(self.shape)}, dtype={self._dtype}{bits})"

    def __getstate__(self) -> dict[str, Any]:
        if self._scheme is None:
            return {"format": _FLOAT_FORMAT, "weight": self.unpack()}
        values, scales, zero_points = self._codes()
        tensors = {"values": values.view(torch.int8), "scales": scales, "zero_points": zero_points}
        return {"format": _QUANTIZED_FORMAT, "float8": values.is_floating_point(), **tensors, **self._scheme._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] == _FLOAT_FORMAT:
            weight = pack_weight(state["weight"])
        elif state["format"] == _QUANTIZED_FORMAT:
            values = state["values"].view(torch.float8_e4m3fn if state["float8"] else torch.int8)
            scheme = Scheme(*(state[name] for name in Scheme._fields))
            weight = pack_codes(Codes(values, state["scales"], state["zero_points"]), scheme)
        else:
            raise ValueError(
                f"this PackedWeight was saved in format {state['format']}, "
                f"but this release reads up to {_QUANTIZED_FORMAT}; upgrade cpu-ops"
            )
        vars(self).update(vars(weight))


# Pickles name the class by its public path.
PackedWeight.__module__ = "cpu_ops"


def pack_weight(weight: Tensor, *, compress: bool | None = None) -> PackedWeight:
    """Copies a weight [N, K] into the layout of the active ISA, or of the active provider.

    `compress` holds bfloat16 in 12 bits, and changes no result. By default `CPU_OPS_COMPRESS` decides.
    """
    if not isinstance(weight, Tensor):
        raise TypeError(f"cpu_ops.pack_weight: weight is a {type(weight).__name__}, but must be a Tensor")
    if not isinstance(compress, bool | None):
        raise TypeError(f"cpu_ops.pack_weight: compress is {compress!r}, but must be True, False or None")
    return pack(weight, compress=compress)


@constant_in_graphs
def _compresses_by_default(provider: str) -> bool:
    setting = _settings.compress()
    return setting == "on" or (setting == "auto" and provider == "native" and active_isa() in _COMPRESSING_ISAS)


def pack(
    weight: Tensor, *, provider: str | None = None, compress: bool | None = None, for_linear_only: bool = False
) -> PackedWeight:
    """With `for_linear_only` the result may keep no plain values, and must never be unpacked."""
    provider = provider or _providers.for_packing(weight.dtype)
    compress = weight.dtype == torch.bfloat16 and (_compresses_by_default(provider) if compress is None else compress)
    provider = "native" if compress else provider  # No other compresses.
    weight = weight.detach()
    # Ours takes empty weights, and refuses bad ones. zentorch's layout has no size that a graph could know.
    fits = weight.dim() == 2 and weight.is_cpu and weight.dtype in FLOAT_DTYPES
    if provider == "triton" and fits:
        data = weight.clone(memory_format=torch.contiguous_format)
    elif provider == "zentorch" and fits and not torch.compiler.is_dynamo_compiling() and weight.numel() > 0:
        data = _providers.module(provider).pack(weight, _settings.zentorch_prepacks(), not for_linear_only)
    else:
        provider, data = "native", ops._pack_weight.default(weight, compress)
    return PackedWeight(data, weight.shape[0], weight.shape[1], weight.dtype, provider)


def pack_codes(codes: Codes, scheme: Scheme) -> PackedWeight:
    data = ops._pack_quantized.default(*codes, *scheme)
    weight = PackedWeight(data, codes.values.shape[0], codes.values.shape[1], codes.scales.dtype, "native")
    weight._scheme, weight._blanks = scheme, codes.blanks()
    weight._kind = (
        f"{codes.values.dtype} {scheme.bits} {scheme.activations} {scheme.input_scale} {scheme.input_zero_point}"
    )
    return weight


@constant_in_graphs
def exported(weight: PackedWeight, part: int = 0) -> Any:
    """The plain values, or one of the codes' tensors, as a constant of the program that is being exported."""
    with _disable_current_modes():
        return weight.unpack() if weight._scheme is None else weight._codes()[part]


@fake("_pack_weight", returns_floats=False)
def _(weight: Tensor, compress: bool = False) -> Tensor:
    return weight.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8)


@fake("_unpack_rows", returns_floats=False)
def _(weight: Tensor, rows: Tensor, depth: int, dtype: torch.dtype) -> Tensor:
    return weight.new_empty((rows.shape[0], depth), dtype=dtype)
