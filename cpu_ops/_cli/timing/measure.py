"""Times one kernel call against the roofline and against its peers."""

import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from cpu_ops._cli.timing.roofline import Roofline
from cpu_ops._cli.timing.rounds import Figures, medians, take_turns, timed

_PEER_SECONDS = 1.0  # A slow peer gets no more rounds once it has run for this long.


@dataclass(frozen=True)
class Case:
    """One call to time. `ours` holds our variants of it, and `peers` what they are compared with."""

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
    """A case's medians over the rounds. A share is the time that the roofline allows, divided by the time taken."""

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


def measure(case: Case, roofline: Roofline, rounds: int) -> Result:
    """The roofline takes a turn in every round too, so each share compares times from the same moment."""

    def limits() -> Figures:
        flops, bandwidth = roofline.flops_per_second(case.dtype), roofline.bytes_per_second()
        seconds = max(case.flops / flops, case.bytes / bandwidth)
        return {"gflops": flops / 1e9, "gbps": bandwidth / 1e9, "seconds": seconds}

    contestants = {"roofline": limits} | {name: timed(call) for name, call in (case.ours | case.peers).items()}
    samples = take_turns(contestants, rounds, budgets=dict.fromkeys(case.peers, _PEER_SECONDS))
    typical = {name: medians(figures) for name, figures in samples.items()}

    def share(name: str) -> float:
        pairs = zip(samples["roofline"]["seconds"], samples[name]["seconds"], strict=True)
        return statistics.median(limit / taken for limit, taken in pairs)

    return Result(
        table=case.table,
        label=case.label,
        rows=case.rows,
        flops=case.flops,
        bytes=case.bytes,
        peak_gflops=typical["roofline"]["gflops"],
        peak_gbps=typical["roofline"]["gbps"],
        seconds={name: typical[name]["seconds"] for name in case.ours},
        shares={name: share(name) for name in case.ours},
        peer_seconds={name: typical[name]["seconds"] for name in case.peers},
    )


def mean_shares(results: list[Result]) -> dict[str, float]:
    """The geometric mean of each variant's share."""
    names = dict.fromkeys(name for result in results for name in result.shares)
    return {name: statistics.geometric_mean(r.shares[name] for r in results if name in r.shares) for name in names}


def by_table(results: list[Result]) -> dict[str, list[Result]]:
    return {table: list(members) for table, members in itertools.groupby(results, lambda result: result.table)}
