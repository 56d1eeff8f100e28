"""The interface of a weight format."""

import abc
import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Format(abc.ABC):
    """Says how a packed buffer encodes a weight [N, K]. Methods take that buffer as `data`.

    Fields must be numbers, strings, dtypes or tuples of those. Dynamo guards on them, and their `repr` goes into the
    key of vLLM's saved graphs.
    """

    # Identifies the format in a pickle. A number that has been released must keep its meaning.
    number: ClassVar[int]
    # The public op in `torch.ops.cpu_ops` that an exported program calls, as op(x, *self.export(data), *epilogue).
    exported_op: ClassVar[str]

    out_features: int
    in_features: int
    # The dtype that the weight unpacks to by default.
    dtype: torch.dtype
    # The name of the provider whose linear op reads the buffer.
    provider: str

    @abc.abstractmethod
    def unpack(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        """The whole weight as a plain tensor, dequantised if need be."""

    @abc.abstractmethod
    def rows(self, data: Tensor, indices: Tensor) -> Tensor:
        """The rows at `indices` [count], in `self.dtype`, for an embedding look-up."""

    @abc.abstractmethod
    def save(self, data: Tensor) -> dict[str, Any]:
        """What a pickle holds beside the format's number. It must not depend on the ISA or the provider."""

    @classmethod
    @abc.abstractmethod
    def load(cls, state: dict[str, Any]) -> tuple["Format", Tensor]:
        """Packs what `save` returned, for this machine."""

    @abc.abstractmethod
    def export(self, data: Tensor) -> tuple[Any, ...]:
        """The arguments of `exported_op` that stand for the weight. They must not depend on the ISA either."""

    @abc.abstractmethod
    def fusion_key(self) -> str:
        """Equal for two weights only if one kernel call can read both, as the gate and up projections of an MLP."""

    def details(self) -> dict[str, Any]:
        """What the weight's `repr` shows after its shape and dtype."""
        return {}

    def quantizes_activations(self) -> bool:
        """Whether `linear` quantises x before the GEMM."""
        return False
