"""Weights in float32, bfloat16 or float16, in any provider's layout, compressed or not."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from cpu_ops._providers import NATIVE, PROVIDERS, for_packing
from cpu_ops._runtime import settings
from cpu_ops._runtime.library import constant_in_graphs
from cpu_ops._weights.formats.base import Format


@constant_in_graphs
def _compresses_by_default(provider: str) -> bool:
    setting = settings.compress()
    return setting == "on" or (setting == "auto" and PROVIDERS[provider].compresses_by_default())


@dataclasses.dataclass(frozen=True)
class FloatFormat(Format):
    """Compression is lossless and the buffer's header records it, so only the C++ tells compressed weights apart."""

    number = 1
    exported_op = "linear"

    @staticmethod
    def pack(
        weight: Tensor, provider: str | None = None, compress: bool | None = None, for_linear_only: bool = False
    ) -> tuple["FloatFormat", Tensor]:
        provider = provider or for_packing(weight.dtype)
        if weight.dtype != torch.bfloat16:
            compress = False
        elif compress is None:
            compress = _compresses_by_default(provider)
        if compress or not PROVIDERS[provider].can_pack(weight):
            provider = NATIVE
        data = PROVIDERS[provider].pack(weight.detach(), compress=compress, for_linear_only=for_linear_only)
        return FloatFormat(weight.shape[0], weight.shape[1], weight.dtype, provider), data

    def unpack(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        return self.rows(data, torch.arange(self.out_features, device="cpu")).to(dtype)

    def rows(self, data: Tensor, indices: Tensor) -> Tensor:
        return PROVIDERS[self.provider].rows(data, indices, (self.out_features, self.in_features), self.dtype)

    def save(self, data: Tensor) -> dict[str, Any]:
        return {"weight": self.unpack(data, self.dtype)}

    @classmethod
    def load(cls, state: dict[str, Any]) -> tuple[Format, Tensor]:
        return cls.pack(state["weight"])

    def export(self, data: Tensor) -> tuple[Any, ...]:
        return (self.unpack(data, self.dtype),)

    def fusion_key(self) -> str:
        return ""  # This hashes to 0, the op's default, which plain weights have too.
