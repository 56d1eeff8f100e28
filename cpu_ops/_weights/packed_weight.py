"""A weight in the layout that the kernels read."""

from typing import Any

import torch
from torch import Tensor

from cpu_ops._runtime.forks import serial_after_fork
from cpu_ops._weights.formats import FORMATS
from cpu_ops._weights.formats.base import Format
from cpu_ops._weights.formats.floating import FloatFormat


class PackedWeight:
    """A weight [N, K] for `linear`, from `pack_weight`, `pack_quantized` or `pack_gguf`.

    A pickle holds plain values, which are packed again when it is loaded.
    """

    def __init__(self, format: Format, data: Tensor) -> None:
        self._format = format
        self._data = data
        # Computed here, because under dynamic=True Dynamo makes the format's numbers symbolic while it traces `linear`.
        self._fusion_key = format.fusion_key()

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._format.out_features, self._format.in_features))

    @property
    def dtype(self) -> torch.dtype:
        return self._format.dtype

    @property
    def nbytes(self) -> int:
        return self._data.numel() * self._data.element_size()

    def unpack(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight as a plain tensor. A quantised one is dequantised, by default to `self.dtype`."""
        with serial_after_fork():
            return self._format.unpack(self._data, dtype or self._format.dtype)

    def _rows(self, indices: Tensor) -> Tensor:
        """The same as `self.unpack()[indices]`, for an embedding that is tied to a linear layer."""
        return self._format.rows(self._data, indices)

    def _with_data(self, data: Tensor) -> "PackedWeight":
        """The same weight, read from `data`, which must be a copy of its buffer."""
        return PackedWeight(self._format, data)

    @property
    def _quantizes_activations(self) -> bool:
        return self._format.quantizes_activations()

    def _signature(self) -> str:
        """Describes everything about this weight that a compiled graph may hold as a constant."""
        return repr((self._format, self._data.shape))

    def __repr__(self) -> str:
        fields = {"shape": list(self.shape), "dtype": self.dtype, **self._format.details()}
        return f"PackedWeight({', '.join(f'{name}={value}' for name, value in fields.items())})"

    def __getstate__(self) -> dict[str, Any]:
        with serial_after_fork():
            return {"format": self._format.number, **self._format.save(self._data)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] not in FORMATS:
            raise ValueError(
                f"this PackedWeight was saved in format {state['format']}, "
                f"but this release reads up to {max(FORMATS)}; upgrade cpu-ops"
            )
        PackedWeight.__init__(self, *FORMATS[state["format"]].load(state))


# Pickles name the class by its public path, so that this file can move.
PackedWeight.__module__ = "cpu_ops"


def pack(
    weight: Tensor, *, provider: str | None = None, compress: bool | None = None, for_linear_only: bool = False
) -> PackedWeight:
    """As `pack_weight`, with two more options for our own callers.

    Args:
        provider: The name of a provider, in place of the one that the settings choose.
        for_linear_only: Lets the provider drop the plain values. The result must then never be unpacked.
    """
    return PackedWeight(*FloatFormat.pack(weight, provider, compress, for_linear_only))
