"""Where each tensor of a checkpoint comes from in a GGUF file. These are plain values, and are kept as JSON."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """Some rows of a stored tensor.

    Attributes:
        start, stop, runs: The tensor is cut into `runs` equal parts, and each gives these of its rows.
        swap: If it is (a, b, c), each a * b * c of those are then read as [b, a, c].
    """

    tensor: str
    start: int = 0
    stop: int | None = None
    runs: int = 1
    swap: tuple[int, int, int] | None = None

    def of(self, values: Tensor) -> Tensor:
        """Takes them from anything that has the tensor's first axis."""
        values = values.unflatten(0, (self.runs, -1))[:, self.start : self.stop].flatten(0, 1)
        return values.unflatten(0, (-1, *self.swap)).transpose(1, 2).flatten(0, 3) if self.swap else values


class Source(NamedTuple):
    """One tensor, as Transformers saves it.

    Attributes:
        parts: Its rows, in order.
        shape: If given, it is read as floats and given this shape. If not, it is a matrix that keeps the file's types.
        added: What the converter has added to every value, as to the weights of Gemma's norms.
        is_decay: Whether the file holds -exp() of it.
        is_float32: Whether the model keeps it in float32, whatever its own dtype.
        is_latent: Whether its two parts are DeepSeek's maps from the latent: the keys' transposed, and the values'.
        input_swap: If it is (a, b, c), an input of [a, b, c] has to be made [b, a, c] for this matrix's columns.
    """

    parts: list[Rows]
    shape: list[int] | None = None
    added: int = 0
    is_decay: bool = False
    is_float32: bool = False
    is_latent: bool = False
    input_swap: tuple[int, int, int] | None = None

    @staticmethod
    def from_json(fields: list[Any]) -> "Source":
        return Source([Rows(*part) for part in fields[0]], *fields[1:])

    def restore(self, stored: list[Tensor]) -> Tensor:
        """Takes the float32 values of each part's whole tensor."""
        assert self.shape is not None
        if self.is_latent:
            return torch.cat([stored[0].mT, stored[1]], 1).view(self.shape)
        values = torch.cat([part.of(x) for part, x in zip(self.parts, stored, strict=True)]).view(self.shape)
        return (-values).log() if self.is_decay else values - self.added
