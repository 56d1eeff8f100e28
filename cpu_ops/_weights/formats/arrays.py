"""Quantised weights that are plain arrays: codes, with a scale and perhaps a zero point for each group along K.

A code is the number that is stored for one element, before it is scaled.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpu_ops._providers import NATIVE
from cpu_ops._runtime.library import ops
from cpu_ops._weights.formats.base import Format

# An op takes `activations` as an index into this tuple.
ACTIVATION_TYPES = ("float", "int8", "int8_asymmetric", "int8_grouped")

# Dequantising needs several float32 temporaries, so it works on this many elements at a time.
_CHUNK_ELEMENTS = 1 << 18


class Scheme(NamedTuple):
    """How a weight and its activations are quantised. The fields are in the order in which the ops take them."""

    bits: int
    group: int
    activations: int
    input_scale: float | None
    input_zero_point: int


class Codes(NamedTuple):
    """The weight `(values - zero_points) * scales` as plain tensors. `values` is [N, K], and the others [N, groups]."""

    values: Tensor
    scales: Tensor
    zero_points: Tensor | None

    def dequantize(self, rows: Tensor | slice, group: int, dtype: torch.dtype) -> Tensor:
        groups = torch.arange(self.values.shape[1], device="cpu") // group
        result = self.values[rows].to(torch.float64 if dtype == torch.float64 else torch.float32)
        if self.zero_points is not None:
            result.sub_(self.zero_points[rows][:, groups])
        return result.mul_(self.scales[rows][:, groups]).to(dtype)


@dataclasses.dataclass(frozen=True)
class ArrayFormat(Format):
    """`dtype` is that of the scales."""

    number = 2
    exported_op = "quantized_linear"

    scheme: Scheme
    code_dtype: torch.dtype
    has_zero_points: bool

    @staticmethod
    def pack(codes: Codes, scheme: Scheme) -> tuple["ArrayFormat", Tensor]:
        data = ops._pack_quantized.default(*codes, *scheme)
        (n, k), has_zero_points = codes.values.shape, codes.zero_points is not None
        return ArrayFormat(n, k, codes.scales.dtype, NATIVE, scheme, codes.values.dtype, has_zero_points), data

    def codes(self, data: Tensor) -> Codes:
        """The tensors that were packed."""
        n, groups = self.out_features, -(-self.in_features // self.scheme.group)
        codes = Codes(
            torch.empty(n, self.in_features, dtype=self.code_dtype, device="cpu"),
            torch.empty(n, groups, dtype=self.dtype, device="cpu"),
            torch.empty(n, groups, dtype=torch.int8, device="cpu") if self.has_zero_points else None,
        )
        ops._unpack_quantized.default(data, *codes)
        return codes

    def unpack(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        codes = self.codes(data)
        if torch.compiler.is_compiling():  # Inductor fuses the temporaries away, and would unroll the loop below.
            return codes.dequantize(slice(None), self.scheme.group, dtype)
        result = torch.empty(codes.values.shape, dtype=dtype, device="cpu")
        step = max(1, _CHUNK_ELEMENTS // max(1, self.in_features))
        for start in range(0, self.out_features, step):
            rows = slice(start, start + step)
            result[rows] = codes.dequantize(rows, self.scheme.group, dtype)
        return result

    def rows(self, data: Tensor, indices: Tensor) -> Tensor:
        """This reads the whole buffer on each call, since the op that unpacks codes takes no indices."""
        return self.codes(data).dequantize(indices, self.scheme.group, self.dtype)

    def save(self, data: Tensor) -> dict[str, Any]:
        values, scales, zero_points = self.codes(data)
        # `pickle` cannot load a float8 tensor, so its bytes are saved as int8.
        tensors = {"values": values.view(torch.int8), "scales": scales, "zero_points": zero_points}
        return {"float8": values.is_floating_point(), **tensors, **self.scheme._asdict()}

    @classmethod
    def load(cls, state: dict[str, Any]) -> tuple[Format, Tensor]:
        values = state["values"].view(torch.float8_e4m3fn if state["float8"] else torch.int8)
        scheme = Scheme(*(state[name] for name in Scheme._fields))
        return cls.pack(Codes(values, state["scales"], state["zero_points"]), scheme)

    def export(self, data: Tensor) -> tuple[Any, ...]:
        return (*self.codes(data), *self.scheme)

    def fusion_key(self) -> str:
        # The two weights share a kernel and one packed copy of x, which has sums for each group.
        return f"{self.code_dtype} {self.has_zero_points} {tuple(self.scheme)}"

    def details(self) -> dict[str, Any]:
        return {"bits": self.scheme.bits}

    def quantizes_activations(self) -> bool:
        return ACTIVATION_TYPES[self.scheme.activations] != "float"
