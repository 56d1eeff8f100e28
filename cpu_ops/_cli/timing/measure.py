"""Timing. A shared machine's limits drift by the minute, so they are measured again in every round."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from cpu_ops._runtime import machine as _machine
from cpu_ops._runtime.library import ops

_T = TypeVar("_T")

_SAMPLE_SECONDS = 0.01
_PEER_SECONDS = 1.0  # A slow peer gets no more rounds once it has had this much.


@dataclass(frozen=True)
class Case:
    """One piece of work, done by each of our variants and each peer."""

    table: str
    label: str
    dtype: torch.dtype
    flops: int
    bytes: int
    ours: dict[str, Callable[[], object]]
    peers: dict[str, Callable[[], object]] = field(default_factory=dict)
    rows: int | None = None


@dataclass(frozen=True)
class Result:
    """Medians over the rounds. A share is the roofline's time over ours."""

    table: str
    label: str
    rows: int | None
    flops: int
    bytes: int
    peak_gflops: float
    peak_gbps: float
    seconds: dict[str, float]
    shares: dict[str, float]
    peer_seconds: dict[str, float]


def pool_bytes() -> int:
    """How much data to cycle through, so that none of it is still cached when its turn comes again."""
    return max(256 << 20, 8 * _machine.last_level_cache(_machine.process_cpus()))


def cycling(function: Callable[[_T], object], pool: Iterable[_T]) -> Callable[[], object]:
    items = itertools.cycle(pool)
    return lambda: function(next(items))


def _seconds_per_call(function: Callable[[], object]) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SAMPLE_SECONDS or calls == 0:
        function()
        calls += 1
    return elapsed / calls


class Roofline:
    """The active ISA's peak of multiply-adds, and the bandwidth of reads from memory, on all threads."""

    def __init__(self) -> None:
        self._memory = ops._allocate_streamed(pool_bytes()).fill_(1)

    def flops_per_second(self, dtype: torch.dtype) -> float:
        """With the instructions that the kernels use for `dtype`."""
        like, start = torch.empty(0, dtype=dtype), time.perf_counter()
        return ops._peak_multiply_add(like, 1 << 22) / (time.perf_counter() - start)

    def bytes_per_second(self) -> float:
        return len(self._memory) / _seconds_per_call(lambda: ops._peak_read(self._memory))


def measure(case: Case, roofline: Roofline, rounds: int) -> Result:
    peaks, bandwidths = [], []
    ours: dict[str, list[float]] = {name: [] for name in case.ours}
    peers: dict[str, list[float]] = {name: [] for name in case.peers}
    for _ in range(rounds):
        peaks.append(roofline.flops_per_second(case.dtype))
        bandwidths.append(roofline.bytes_per_second())
        for name, function in case.ours.items():
            ours[name].append(_seconds_per_call(function))
        for name, function in case.peers.items():
            if sum(peers[name]) < _PEER_SECONDS:
                peers[name].append(_seconds_per_call(function))

    limits = [max(case.flops / peak, case.bytes / rate) for peak, rate in zip(peaks, bandwidths, strict=True)]
    return Result(
        table=case.table,
        label=case.label,
        rows=case.rows,
        flops=case.flops,
        bytes=case.bytes,
        peak_gflops=statistics.median(peaks) / 1e9,
        peak_gbps=statistics.median(bandwidths) / 1e9,
        seconds={name: statistics.median(times) for name, times in ours.items()},
        shares={
            name: statistics.median(limit / taken for limit, taken in zip(limits, times, strict=True))
            for name, times in ours.items()
        },
        peer_seconds={name: statistics.median(times) for name, times in peers.items()},
    )


def mean_shares(results: list[Result]) -> dict[str, float]:
    """The geometric mean of each variant's share."""
    names = dict.fromkeys(name for result in results for name in result.shares)
    return {name: statistics.geometric_mean(r.shares[name] for r in results if name in r.shares) for name in names}


def by_table(results: list[Result]) -> dict[str, list[Result]]:
    return {table: list(group) for table, group in itertools.groupby(results, lambda result: result.table)}
