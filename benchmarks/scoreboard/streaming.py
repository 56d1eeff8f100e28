"""Runs the workloads on any engine that tells when each token arrives."""

import random
from abc import ABC, abstractmethod

from benchmarks.scoreboard import workloads
from benchmarks.scoreboard.workloads import OUTPUT, PROMPT, REQUESTS
from cpu_ops._cli.timing.rounds import Figures


class Engine(ABC):
    def __init__(self) -> None:
        self._draw = random.Random(0)
        self._serve(1, 16, 4)

    @abstractmethod
    def arrivals(self, prompts: list[list[int]], tokens: int) -> list[list[float]]:
        """Sends requests together. For each, returns the seconds from then to each piece of its answer."""

    def _serve(self, requests: int, length: int, tokens: int) -> list[list[float]]:
        return self.arrivals([self._draw.choices(range(100, 10000), k=length) for _ in range(requests)], tokens)

    def prefill(self) -> Figures:
        [[first]] = self._serve(1, workloads.LONG_PROMPT, 1)
        return {workloads.PREFILL: workloads.LONG_PROMPT / first}

    def decode(self) -> Figures:
        [arrivals] = self._serve(1, PROMPT, OUTPUT)
        return {workloads.DECODE_ONE: (OUTPUT - 1) / (arrivals[-1] - arrivals[0])}

    def batch(self) -> Figures:
        # Time the request whose first token came last, since no other request's prefill interrupts its decode.
        answers = self._serve(REQUESTS, PROMPT, OUTPUT)
        latest, end = max(answers), max(arrivals[-1] for arrivals in answers)
        return {
            workloads.DECODE_MANY: REQUESTS * (OUTPUT - 1) / (latest[-1] - latest[0]),
            workloads.SERVE: REQUESTS * (PROMPT + OUTPUT) / end,
        }

    def long(self) -> Figures:
        [arrivals] = self._serve(1, workloads.DOCUMENT, OUTPUT)
        return {
            workloads.LONG_PREFILL: workloads.DOCUMENT / arrivals[0],
            workloads.LONG_DECODE: (OUTPUT - 1) / (arrivals[-1] - arrivals[0]),
        }
