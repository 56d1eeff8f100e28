"""Quantised weights that are rows of blocks: GGUF's types, which include MXFP4 and NVFP4, and our own."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cpu_ops._providers import NATIVE
from cpu_ops._runtime.library import FLOAT_DTYPES, ops
from cpu_ops._weights.formats.base import Format

OWN_TYPES = ("ROT4", "ROT5", "ROT6", "ROT8", "INT12")
FLAT_TYPES = ("FLAT3_S", "FLAT3_XXS", "FLAT2_XXS", "FLAT2", "FLAT1")


def block_of(type_name: str) -> tuple[int, int]:
    """The weights in a block of a type, and its bytes. Raises ValueError for a type that we lack."""
    weights, size = ops._gguf_block.default(type_name)
    return weights, size


def has_grid(type_name: str) -> bool:
    """Whether a type of GGUF's is packed as one of FLAT_TYPES. csrc/core/weights/quantized_grids.h says why."""
    return type_name.startswith(("IQ1_", "IQ2_", "IQ3_"))


@functools.cache
def _grid_levels(type_name: str) -> Tensor:
    """The grids are constants of the format, and come from GGUF's own package."""
    from gguf import quants

    kind = getattr(quants, type_name)
    kind.init_grid()
    return torch.from_numpy(kind.grid[0, 0]).unique(return_inverse=True)[1].to(torch.uint8)


@dataclasses.dataclass(frozen=True)
class BlockFormat(Format):
    """The plain form is blocks, as uint8 [N, bytes of a row]. `in_features` may end inside a row's last block.

    NVFP4 has a float32 factor for each row too, its row scale, which GGUF keeps outside the blocks.
    """

    number = 3
    exported_op = "gguf_linear"

    type_name: str
    int8_activations: bool  # Beside INT12 they are int16, and this must be true.

    @staticmethod
    def of(shape: Sequence[int], dtype: torch.dtype, type_name: str, int8_activations: bool = True) -> "BlockFormat":
        kind = OwnBlockFormat if type_name in OWN_TYPES else FlatBlockFormat if type_name in FLAT_TYPES else BlockFormat
        return kind(shape[0], shape[1], dtype, NATIVE, type_name, int8_activations)

    @staticmethod
    def pack(
        blocks: Tensor,
        row_scales: Tensor | None,
        type_name: str,
        in_features: int,
        int8_activations: bool,
        dtype: torch.dtype,
    ) -> tuple["BlockFormat", Tensor]:
        if has_grid(type_name):
            blocks, type_name = ops._flatten_gguf.default(blocks, _grid_levels(type_name), type_name)
        data = ops._pack_gguf.default(blocks, row_scales, type_name, in_features, int8_activations)
        return BlockFormat.of((len(blocks), in_features), dtype, type_name, int8_activations), data

    @staticmethod
    def quantize(weight: Tensor, type_name: str, int8_activations: bool = True) -> tuple["BlockFormat", Tensor]:
        data = ops._quantize_weight.default(weight.detach(), type_name, int8_activations)
        return BlockFormat.of(weight.shape, weight.dtype, type_name, int8_activations), data

    def blocks(self, data: Tensor) -> tuple[Tensor, Tensor | None]:
        """The blocks and the row scales that were packed."""
        n, (weights, size) = self.out_features, block_of(self.type_name)
        blocks = torch.empty(n, -(-self.in_features // weights) * size, dtype=torch.uint8, device="cpu")
        row_scales = torch.empty(n, dtype=torch.float32, device="cpu") if self.type_name == "NVFP4" else None
        ops._unpack_gguf.default(data, blocks, row_scales)
        return blocks, row_scales

    def unpack(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        indices = torch.arange(self.out_features, device="cpu")
        written = dtype if dtype in FLOAT_DTYPES else torch.float32
        return ops._unpack_rows.default(data, indices, self.in_features, written).to(dtype)

    def rows(self, data: Tensor, indices: Tensor) -> Tensor:
        return ops._unpack_rows.default(data, indices, self.in_features, self.dtype)

    def save(self, data: Tensor) -> dict[str, Any]:
        names = ("blocks", "row_scales", "type_name", "in_features", "int8_activations")
        return dict(zip(names, self.export(data), strict=True)) | {"dtype": self.dtype}

    @classmethod
    def load(cls, state: dict[str, Any]) -> tuple[Format, Tensor]:
        return cls.pack(**{name: value for name, value in state.items() if name != "format"})

    def export(self, data: Tensor) -> tuple[Any, ...]:
        return (*self.blocks(data), self.type_name, self.in_features, self.int8_activations)

    def fusion_key(self) -> str:
        return f"{self.type_name} {self.int8_activations}"

    def details(self) -> dict[str, Any]:
        return {"type": self.type_name}

    def quantizes_activations(self) -> bool:
        return self.int8_activations


class OwnBlockFormat(BlockFormat):
    """For OWN_TYPES. It has a number of its own, so that a release that lacks those says to upgrade."""

    number = 4


class FlatBlockFormat(BlockFormat):
    """The same for FLAT_TYPES."""

    number = 5


class UnpackedBlockFormat(BlockFormat):
    """For a prepacked weight inside an exported program. `data` is its plain blocks, and all ops on it are public."""

    def blocks(self, data: Tensor) -> tuple[Tensor, None]:
        return data, None

    def unpack(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        return ops.gguf_rows.default(data, self.type_name, self.in_features, self.dtype).to(dtype)

    def rows(self, data: Tensor, indices: Tensor) -> Tensor:
        return self.unpack(data.index_select(0, indices), self.dtype)
