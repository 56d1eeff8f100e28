"""Float tensors that hold addresses. Each run of 16 elements in a row is

    | NaN | the tensor's number | the row | the run's place in the row | zeros |

where each of the three is three digits in base 256, which every float dtype holds exactly. The NaN tells a stand-in
from real values, and shows if one is ever computed with.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

RUN = 16
_SHIFTS = torch.tensor([16, 8, 0], device="cpu")


class Addresses(NamedTuple):
    """Of the rows of a matrix. `numbers` is 0 for a row of zeros, which is padding."""

    numbers: Tensor
    rows: Tensor
    first_column: int


def can_stand_for(tensor: Tensor) -> bool:
    is_matrix = tensor.dim() > 1 and tensor.is_floating_point() and tensor.numel() > 0
    return is_matrix and tensor.shape[-1] % RUN == 0 and tensor.shape[:-1].numel() < 1 << 24


def stand_in(number: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Numbers start at 1. The rows of all leading axes are counted through."""
    rows = torch.arange(math.prod(shape[:-1]), device="cpu")
    return _encode(Addresses(torch.full_like(rows, number), rows, 0), shape[-1], dtype).view(*shape)


def _encode(addresses: Addresses, width: int, dtype: torch.dtype) -> Tensor:
    def digits(values: Tensor) -> Tensor:
        return values[:, None] >> _SHIFTS & 0xFF

    of_rows = torch.zeros(len(addresses.rows), 1, RUN, dtype=dtype, device="cpu")
    of_rows[:, 0, 0], of_rows[:, 0, 1:4], of_rows[:, 0, 4:7] = torch.nan, *map(digits, addresses[:2])
    of_runs = torch.zeros(width // RUN, RUN, dtype=dtype, device="cpu")
    of_runs[:, 7:10] = digits(torch.arange(width // RUN, device="cpu") + addresses.first_column // RUN)
    matrix = (of_rows + of_runs).flatten(1)
    matrix[addresses.numbers == 0] = 0
    return matrix


def addresses_in(matrix: Tensor) -> Addresses | None:
    """None unless the matrix is whole rows of stand-ins, or the same columns of each, and padding."""
    if not can_stand_for(matrix) or not (is_marked := matrix[:, 0].isnan()).any():
        return None
    fields = matrix[:, 1:10].nan_to_num(0, 0, 0).long().view(-1, 3, 3)
    numbers, rows, runs = (fields << _SHIFTS).sum(2).unbind(1)
    addresses = Addresses(numbers * is_marked, rows, int(runs[is_marked][0]) * RUN)
    expected = _encode(addresses, matrix.shape[1], matrix.dtype)
    return addresses if torch.equal(matrix.nan_to_num(-1), expected.nan_to_num_(-1)) else None
