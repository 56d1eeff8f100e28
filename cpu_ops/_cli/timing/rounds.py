"""Times contestants in turns.

A shared machine's speed drifts from one minute to the next. Running each contestant once in every round exposes all
of them to the same drift, so their ratios are steadier than their times.
"""

import math
import statistics
import time
from collections.abc import Callable, Mapping

# The figures from one run of a contestant, by name.
Figures = dict[str, float]
Contestant = Callable[[], Figures]

# For each figure, its value in each round.
Samples = dict[str, list[float]]

_SAMPLE_SECONDS = 0.01
_SPIN_SECONDS = 0.3


def seconds_per_call(function: Callable[[], object]) -> float:
    """The mean time of a call, over as many calls as fill 10 ms."""
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SAMPLE_SECONDS or calls == 0:
        function()
        calls += 1
    return elapsed / calls


def timed(function: Callable[[], object]) -> Contestant:
    """Makes a function into a contestant whose one figure is "seconds"."""
    return lambda: {"seconds": seconds_per_call(function)}


def settle() -> None:
    """Waits until idle OpenMP threads stop spinning. Call it before timing another process on the same cores."""
    time.sleep(_SPIN_SECONDS)


def take_turns(
    contestants: Mapping[str, Contestant],
    rounds: int,
    *,
    seconds: float = math.inf,
    budgets: Mapping[str, float] | None = None,
) -> dict[str, Samples]:
    """Runs the contestants in order, `rounds` times over, and returns the samples of each.

    Args:
        contestants: The functions to run, by name. Each runs at least once.
        rounds: The most rounds to run.
        seconds: No new round starts after this long.
        budgets: A contestant that is named here drops out once it has run for this many seconds.
    """
    samples: dict[str, Samples] = {name: {} for name in contestants}
    seconds_left = {name: (budgets or {}).get(name, math.inf) for name in contestants}
    deadline = time.monotonic() + seconds
    for _ in range(rounds):
        for name in list(seconds_left):
            start = time.monotonic()
            for figure, value in contestants[name]().items():
                samples[name].setdefault(figure, []).append(value)
            seconds_left[name] -= time.monotonic() - start
            if seconds_left[name] <= 0:
                del seconds_left[name]
        if time.monotonic() >= deadline:
            break
    return samples


def medians(samples: Samples) -> Figures:
    return {figure: statistics.median(values) for figure, values in samples.items()}
