"""Prepares the machine for timing, and measures its limits."""

import itertools
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from cpu_ops._cli.timing.rounds import seconds_per_call
from cpu_ops._runtime import machine, settings, threads
from cpu_ops._runtime.library import ops

_T = TypeVar("_T")

_PEAK_ITERATIONS = 1 << 22


def claim_cores() -> None:
    """Runs one pinned thread on each core, as the server does, unless the user has placed OpenMP's threads."""
    if not settings.openmp_binds_threads():
        cores = machine.cores(machine.allowed_cpus())
        torch.set_num_threads(threads.count(cores))
        threads.bind(cores)


def pool_bytes() -> int:
    """How much data to cycle through, so that none of it is still in a cache when its turn comes again."""
    cpus = threads.pool_cpus()
    # On many-core ARM CPUs, the L2 caches together are larger than the L3.
    return max(256 << 20, *(8 * machine.cache_bytes(level, cpus) for level in (2, 3)))


def cycling(function: Callable[[_T], object], pool: Iterable[_T]) -> Callable[[], object]:
    """Returns a function that calls `function` on the next item of `pool` each time."""
    items = itertools.cycle(pool)
    return lambda: function(next(items))


class Roofline:
    """Measures the active ISA's peak rate of multiply-adds, and the bandwidth of memory reads, on all threads."""

    def __init__(self) -> None:
        self._memory = ops._allocate_streamed(pool_bytes()).fill_(1)

    def flops_per_second(self, dtype: torch.dtype) -> float:
        """The peak of the instructions that the kernels use for `dtype`."""
        like, start = torch.empty(0, dtype=dtype), time.perf_counter()
        return ops._peak_multiply_add(like, _PEAK_ITERATIONS) / (time.perf_counter() - start)

    def bytes_per_second(self) -> float:
        return len(self._memory) / seconds_per_call(lambda: ops._peak_read(self._memory))
