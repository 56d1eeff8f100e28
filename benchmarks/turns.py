"""Contestants in processes of their own, timed in turns, since a shared machine's speed drifts by the minute."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

_MARK = "FIGURES "


def answer_turns(measure: Callable[[], dict[str, float]]) -> None:
    """A contestant's main loop, for once it has warmed up."""
    print(f"{_MARK}{{}}", flush=True)
    for _ in sys.stdin:
        print(f"{_MARK}{json.dumps(measure())}", flush=True)


def _answer(name: str, process: "subprocess.Popen[str]") -> dict[str, float]:
    for line in process.stdout or ():
        if _MARK in line:
            return json.loads(line.split(_MARK)[1])
    raise RuntimeError(f"{name} ended without an answer")


def take_turns(commands: Mapping[str, str], rounds: int) -> None:
    """Starts all shell commands, times one at a time, and prints each figure's median and range."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    with contextlib.ExitStack() as stack:
        processes = {
            name: stack.enter_context(
                subprocess.Popen(["bash", "-c", command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            for name, command in commands.items()
        }
        for name, process in processes.items():
            _answer(name, process)
        for _ in range(rounds):
            for name, process in processes.items():
                time.sleep(0.3)  # Idle OpenMP threads spin for a while.
                print(file=process.stdin, flush=True)
                runs[name].append(_answer(name, process))
    for name, figures in runs.items():
        report(name, {key: [run[key] for run in figures] for key in figures[0]})


def report(name: str, figures: Mapping[str, list[float]]) -> None:
    cells = (
        f"{key} {statistics.median(runs):.2f} ({min(runs):.2f} to {max(runs):.2f})" for key, runs in figures.items()
    )
    print(f"{name}: {', '.join(cells)}", flush=True)
