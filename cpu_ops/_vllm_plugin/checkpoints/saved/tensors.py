"""A quantised tensor in a saved checkpoint. It is stored as bytes, under a name that says what they are."""

import math
import re
from typing import NamedTuple

import torch
from torch import Tensor

from cpu_ops._weights.formats.blocks import OWN_TYPES, BlockFormat, block_of

# The value of "format" in the checkpoint's quantization_config. A number that has been released keeps its meaning.
FORMAT = 1

_RUN = rf"(?:{'|'.join(OWN_TYPES)})\*\d+"
_NAME = re.compile(rf"([^:]+):(\d+(?:x\d+)+):({_RUN}(?:\+{_RUN})*)")


def row_bytes(type_name: str, width: int) -> int:
    weights, size = block_of(type_name)
    return -(-width // weights) * size


class Quantized(NamedTuple):
    """`runs` has the type and the blocks [rows, bytes] of each run of rows. Most tensors have one."""

    name: str
    shape: tuple[int, ...]
    runs: list[tuple[str, Tensor]]

    @staticmethod
    def of(name: str, values: Tensor, types: list[tuple[str, int]]) -> "Quantized":
        parts, runs = values.flatten(0, -2).split([rows for _, rows in types]), []
        for (type_name, _), part in zip(types, parts, strict=True):
            format, data = BlockFormat.quantize(part, type_name)
            runs.append((type_name, format.blocks(data)[0]))
        return Quantized(name, tuple(values.shape), runs)

    def stored(self) -> tuple[str, Tensor]:
        """The name is like "a.qkv_proj.weight:3072x1024:ROT4*2048+ROT5*1024"."""
        types = "+".join(f"{type_name}*{len(blocks)}" for type_name, blocks in self.runs)
        data = torch.cat([blocks.flatten() for _, blocks in self.runs])
        return f"{self.name}:{'x'.join(map(str, self.shape))}:{types}", data

    @staticmethod
    def read(stored_name: str, data: Tensor) -> "Quantized":
        if not (match := _NAME.fullmatch(stored_name)):
            raise ValueError(f"{stored_name} is not the name of a quantised tensor")
        name, shape = match[1], tuple(map(int, match[2].split("x")))
        types = [(run.partition("*")[0], int(run.partition("*")[2])) for run in match[3].split("+")]
        sizes = [rows * row_bytes(type_name, shape[-1]) for type_name, rows in types]
        has_all_rows = sum(rows for _, rows in types) == math.prod(shape[:-1]) and 0 not in sizes
        if not has_all_rows or data.dtype != torch.uint8 or data.shape != (sum(sizes),):
            raise ValueError(f"{name} is damaged: it does not have the rows and bytes that its name says")
        parts = zip(types, data.split(sizes), strict=True)
        return Quantized(name, shape, [(type_name, part.view(rows, -1)) for (type_name, rows), part in parts])
