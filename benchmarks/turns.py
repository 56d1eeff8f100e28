"""Runs each contestant in a process of its own, and has the timing harness give them turns.

The protocol is simple enough for a peer in any language. Once it has warmed up, a contestant prints `FIGURES {}`. For
each line that it then reads, it measures once and prints `FIGURES` and a JSON object, such as `{"decode": 25.2}`.
"""

import contextlib
import functools
import json
import subprocess
import sys
from collections.abc import Callable, Mapping

_MARK = "FIGURES "


def answer_turns(measure: Callable[[], dict[str, float]]) -> None:
    """A contestant's main loop. Call it after warming up."""
    print(f"{_MARK}{{}}", flush=True)
    for _ in sys.stdin:
        print(f"{_MARK}{json.dumps(measure())}", flush=True)


def _read_answer(name: str, process: "subprocess.Popen[str]") -> dict[str, float]:
    for line in process.stdout or ():
        if _MARK in line:
            return json.loads(line.split(_MARK)[1])
    raise RuntimeError(f"{name} ended without an answer")


def sample(commands: Mapping[str, str], rounds: int) -> dict[str, dict[str, list[float]]]:
    """Starts all the shell commands, times one at a time, and returns each one's figures in each round."""
    # A contestant imports this module too, perhaps in an environment that has no cpu-ops.
    from cpu_ops._cli.timing.rounds import settle, take_turns

    def ask(name: str) -> dict[str, float]:
        settle()
        print(file=processes[name].stdin, flush=True)
        return _read_answer(name, processes[name])

    with contextlib.ExitStack() as stack:
        processes = {
            name: stack.enter_context(
                subprocess.Popen(["bash", "-c", command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            for name, command in commands.items()
        }
        for name, process in processes.items():
            _read_answer(name, process)
        return take_turns({name: functools.partial(ask, name) for name in commands}, rounds)


def compare(commands: Mapping[str, str], rounds: int) -> None:
    """Prints the median and the range of each figure that `sample` gives."""
    from cpu_ops._cli.timing.report import print_samples

    print_samples(sample(commands, rounds))
