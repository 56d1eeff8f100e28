"""Runs the workloads on llama.cpp or ik_llama.cpp, with their own benchmark, which includes no HTTP or sampling."""

import re
import sys
from pathlib import Path

from benchmarks.gguf_files import output_of
from benchmarks.scoreboard import workloads
from benchmarks.scoreboard.workloads import OUTPUT, PROMPT, REQUESTS
from cpu_ops._cli.timing.rounds import Figures

PROGRAM = "build/bin/llama-batched-bench"


class Engine:
    def __init__(self, checkout: Path, file: Path, threads: int, *flags: str) -> None:
        self._command = (checkout / PROGRAM, "--model", file, "--threads", threads, *flags)

    def _run(self, requests: int, prompt: int, steps: int) -> Figures:
        """Returns the program's one row of results, by the heading of each column."""
        sizes = ("-npl", requests, "-npp", prompt, "-ntg", steps, "--ctx-size", requests * (prompt + steps))
        rows = re.findall(r"^\|( .*)\|$", output_of(*self._command, *sizes), re.MULTILINE)
        headings, cells = ([cell.strip() for cell in row.split("|")] for row in rows)
        return dict(zip(headings, map(float, cells), strict=True))

    def prefill(self) -> Figures:
        return {workloads.PREFILL: self._run(1, workloads.LONG_PROMPT, 1)["S_PP t/s"]}

    def decode(self) -> Figures:
        return {workloads.DECODE_ONE: self._run(1, PROMPT, OUTPUT - 1)["S_TG t/s"]}

    def batch(self) -> Figures:
        try:
            run = self._run(REQUESTS, PROMPT, OUTPUT - 1)  # The prompt gives the first token.
        except RuntimeError as error:  # ik_llama.cpp has no room in its graph for so many requests to a hybrid.
            print(f"{self._command[0]} gets no figure for a batch:\n{error}", file=sys.stderr)
            return {}
        return {workloads.DECODE_MANY: run["S_TG t/s"], workloads.SERVE: REQUESTS * (PROMPT + OUTPUT) / run["T s"]}

    def long(self) -> Figures:
        run = self._run(1, workloads.DOCUMENT, OUTPUT - 1)
        return {workloads.LONG_PREFILL: run["S_PP t/s"], workloads.LONG_DECODE: run["S_TG t/s"]}
