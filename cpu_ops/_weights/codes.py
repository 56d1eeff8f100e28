"""A quantised weight as plain tensors, and its way into and out of the packed form."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpu_ops._runtime.library import fake, ops

# An op takes `activations` as its index here.
INPUTS = ("float", "int8", "int8_asymmetric")


class Scheme(NamedTuple):
    """In the order in which the ops take it."""

    bits: int
    group: int
    activations: int
    input_scale: float | None
    input_zero_point: int


class Codes(NamedTuple):
    """Scales and zero points are [N, groups]."""

    values: Tensor
    scales: Tensor
    zero_points: Tensor | None

    def dequantized(self, group: int, dtype: torch.dtype) -> Tensor:
        exact = torch.float64 if dtype == torch.float64 else torch.float32
        groups = torch.arange(self.values.shape[1], device="cpu") // group
        steps = self.values.to(exact) - (0 if self.zero_points is None else self.zero_points[:, groups])
        return steps.mul_(self.scales[:, groups]).to(dtype)

    def blanks(self) -> "Codes":
        """Their shapes and dtypes, with no memory."""
        return Codes(*(None if x is None else torch.empty_like(x, device="meta") for x in self))  # type: ignore[arg-type]


def unpack(data: Tensor, blanks: Codes) -> Codes:
    codes: Any = (None if x is None else torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in blanks)
    result = Codes(*codes)
    ops._unpack_quantized.default(data, *result)
    return result


@fake("_pack_quantized", returns_floats=False)
def _(values: Tensor, *args: Any) -> Tensor:
    return values.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8)
