"""Our own C++ kernels."""

import torch
from torch import Tensor

from cpu_ops._providers.base import Provider
from cpu_ops._runtime.library import FLOAT_DTYPES, ops


class Native(Provider):
    """A packed weight is a uint8 buffer whose header names its layout, so one op reads every format."""

    name = "native"
    linear_op = ops._linear.default

    def load(self) -> tuple[torch.dtype, ...]:
        return FLOAT_DTYPES

    def compresses_by_default(self) -> bool:
        return ops._compression_pays()

    def pack(self, weight: Tensor, *, compress: bool, for_linear_only: bool) -> Tensor:
        return ops._pack_weight.default(weight, compress)

    def rows(self, data: Tensor, indices: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        return ops._unpack_rows.default(data, indices, shape[1], dtype)
