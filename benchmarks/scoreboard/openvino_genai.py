"""Runs the workloads on OpenVINO GenAI, with no HTTP. It opens GGUF files of the architecture `llama`."""

import contextlib
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.scoreboard import streaming


class Engine(streaming.Engine):
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process
        super().__init__()

    def arrivals(self, prompts: list[list[int]], tokens: int) -> list[list[float]]:
        print(json.dumps([prompts, tokens]), file=self._process.stdin, flush=True)
        for line in self._process.stdout or ():
            if line.startswith("[["):  # Its other lines are OpenVINO's log.
                return json.loads(line)
        raise RuntimeError("OpenVINO ended without an answer")


@contextlib.contextmanager
def start(python: Path, file: Path, bits: int) -> Iterator[Engine]:
    command: list[Path | str] = [python, "-I", Path(__file__).with_name("openvino_steps.py"), file, str(bits)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Engine(process)
