"""Runs the workloads on llama.cpp, with its own converter and benchmark. Its figures include no HTTP or sampling."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.serving import workloads
from benchmarks.serving.workloads import OUTPUT, PROMPT, REQUESTS
from cpu_ops._cli.timing.rounds import Figures

PROGRAM = "build/bin/llama-batched-bench"


class Engine:
    def __init__(self, checkout: Path, model: Path, kind: str, threads: int, scratch: Path) -> None:
        gguf = scratch / f"{kind}.gguf"
        _output(sys.executable, checkout / "convert_hf_to_gguf.py", model, "--outtype", kind, "--outfile", gguf)
        self._command = (checkout / PROGRAM, "--model", gguf, "--threads", threads, "--output-format", "jsonl")

    def _run(self, requests: int, prompt: int, steps: int) -> Figures:
        sizes = ("-npl", requests, "-npp", prompt, "-ntg", steps, "--ctx-size", requests * (prompt + steps))
        return next(json.loads(line) for line in _output(*self._command, *sizes).splitlines() if line.startswith("{"))

    def prefill(self) -> Figures:
        return {workloads.PREFILL: self._run(1, workloads.LONG_PROMPT, 1)["speed_pp"]}

    def decode(self) -> Figures:
        return {workloads.DECODE_ONE: self._run(1, PROMPT, OUTPUT - 1)["speed_tg"]}

    def batch(self) -> Figures:
        run = self._run(REQUESTS, PROMPT, OUTPUT - 1)  # The prompt gives the first token.
        return {workloads.DECODE_MANY: run["speed_tg"], workloads.SERVE: REQUESTS * (PROMPT + OUTPUT) / run["t"]}

    def costs(self) -> Figures:
        return {}


def _output(*words: object) -> str:
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{words[0]} {words[1]} failed:\n{done.stderr[-4000:]}")
    return done.stdout
