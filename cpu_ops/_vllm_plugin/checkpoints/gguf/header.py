"""Reads the header of one GGUF file. Any count in it may be damaged, so each is checked before it is believed."""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy
import torch
from torch import Tensor

from cpu_ops._weights.formats.blocks import block_of

MAGIC = b"GGUF"
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

# The largest real headers, with 262,144 tokens, have 16 MB and 1.3 million values.
MOST_BYTES, MOST_VALUES, MOST_ENTRIES = 1 << 27, 1 << 22, 1 << 16

TENSOR_TYPES = {
    **{0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K"},
    **{12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S"},
    **{20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"},
    **{29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0"},
}
# The types of a key's value. Those of numbers are as `struct` names them.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


class StoredTensor(NamedTuple):
    """Where a tensor is in a file. `shape` is in torch's order, and counts weights."""

    name: str
    type_name: str
    shape: list[int]
    path: str
    offset: int
    size: int

    def data(self) -> Tensor:
        """The mapped bytes, as [..., bytes of a row]. Dropping the result unmaps them."""
        mapped = numpy.memmap(self.path, numpy.uint8, "c", self.offset, (self.size,))
        return torch.from_numpy(mapped).view(*self.shape[:-1], -1)

    def floats(self) -> Tensor:
        if self.type_name not in FLOAT_TYPES:
            raise ValueError(f"{self.name} has the type {self.type_name}, but must hold floats")
        return self.data().view(FLOAT_TYPES[self.type_name])


def read(path: Path) -> tuple[dict[str, Any], list[StoredTensor]]:
    """Returns the file's keys and its tensors. Raises ValueError, with the reason alone, if it is damaged."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        reader = _Reader(file, file_size)
        tensor_count, key_count = reader.start()
        keys: dict[str, Any] = {}
        for _ in range(key_count):
            name = reader.name()
            if name in keys:
                raise ValueError(f"it has the key {name} twice")
            keys[name] = reader.value(reader.number("I"))
        tensors = [reader.tensor(str(path)) for _ in range(tensor_count)]
        end = file.tell()

    alignment = keys.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 4 or alignment.bit_count() != 1:
        raise ValueError("general.alignment must be a power of 2, and at least 4")
    end = start = end + -end % alignment
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if start + tensor.offset + tensor.size > file_size:
            raise ValueError(f"it is cut short, at {tensor.name}")
        if start + tensor.offset != end:  # Each tensor follows the one before it, with only padding between.
            raise ValueError(f"{tensor.name} overlaps another tensor, or leaves a gap")
        end += tensor.size + -tensor.size % alignment
    return keys, [tensor._replace(offset=start + tensor.offset) for tensor in tensors]


class _Reader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size, self._position, self._values = file, size, 0, 0
        self._place = "its start"  # For errors: the key or the tensor that was named last.

    def _damage(self, reason: str) -> ValueError:
        return ValueError(f"it is damaged at {self._place}: {reason}")

    def _bytes(self, count: int) -> bytes:
        self._position += count
        if self._position > MOST_BYTES:
            raise self._damage(f"its header would take over {MOST_BYTES >> 20} MiB")
        if self._position > self._size:
            raise ValueError(f"it is cut short or damaged, at {self._place}")
        return self._file.read(count)

    def _numbers(self, kind: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{kind}", self._bytes(count * struct.calcsize(f"<{kind}")))

    def number(self, kind: str) -> Any:
        return self._numbers(kind, 1)[0]

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def start(self) -> tuple[int, ...]:
        """Returns the numbers of tensors and of keys."""
        if self._bytes(len(MAGIC)) != MAGIC:
            raise ValueError("it does not start as a GGUF file does")
        if (version := self.number("I")) not in (2, 3):
            is_swapped = version in (2 << 24, 3 << 24)
            raise ValueError("it is big-endian" if is_swapped else f"it is in version {version} of GGUF, not 2 or 3")
        if max(counts := self._numbers("Q", 2)) > MOST_ENTRIES:
            raise self._damage(f"it counts over {MOST_ENTRIES:,} tensors or keys")
        return counts

    def name(self) -> str:
        name = self._string()
        if not (0 < len(name) < 256 and name.isprintable()):
            raise self._damage("what follows is no name")
        self._place = name
        return name

    def value(self, kind: int) -> Any:
        is_array, count = kind == _ARRAY, 1
        if is_array:
            kind, count = self.number("I"), self.number("Q")
        self._values += count
        if self._values > MOST_VALUES:
            raise self._damage(f"its keys would hold over {MOST_VALUES:,} values")
        if kind != _STRING and kind not in _NUMBERS:
            raise self._damage("it has an array of arrays" if kind == _ARRAY else f"no value has the type {kind}")
        values = [self._string() for _ in range(count)] if kind == _STRING else self._numbers(_NUMBERS[kind], count)
        return list(values) if is_array else values[0]

    def tensor(self, path: str) -> StoredTensor:
        """Its offset counts from the end of the header."""
        name, axes = self.name(), self.number("I")
        if not 1 <= axes <= 4:
            raise self._damage(f"it has {axes} axes")
        shape, kind, offset = list(self._numbers("Q", axes))[::-1], self.number("I"), self.number("Q")
        type_name = TENSOR_TYPES.get(kind, f"number {kind}")
        try:
            weights, size = (1, FLOAT_TYPES[type_name].itemsize) if type_name in FLOAT_TYPES else block_of(type_name)
        except ValueError:
            raise ValueError(f"{name} has the type {type_name}, which cpu-ops lacks") from None
        if 0 in shape or shape[-1] % weights:
            raise self._damage(f"no tensor of {type_name} has the shape {shape}")
        return StoredTensor(name, type_name, shape, path, offset, math.prod(shape) // weights * size)
