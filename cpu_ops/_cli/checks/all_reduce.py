"""A check of the all-reduce, with a thread for each rank."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from cpu_ops._runtime.library import ops
from cpu_ops._testing.reference import exact_error


def two_ranks(dtype: torch.dtype) -> Iterator[float]:
    parts, segment = torch.randn(2, 1501, dtype=dtype), torch.zeros(4096, dtype=torch.uint8)  # It takes several rounds.

    def be_rank(rank: int) -> torch.Tensor:
        no_file = -1  # Without one, a rank waits for as long as it takes.
        return ops._all_reduce.default(parts[rank], segment, torch.tensor([rank, 2, no_file], dtype=torch.int32))

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(be_rank, 1)
        for total in (be_rank(0), other.result()):
            yield exact_error(total, parts.float().sum(0).to(dtype))
