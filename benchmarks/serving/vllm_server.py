"""Runs the workloads on a vLLM server, through HTTP."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.server import Server
from benchmarks.serving import workloads
from benchmarks.serving.workloads import OUTPUT, PROMPT, REQUESTS
from cpu_ops._cli.timing.rounds import Figures

FLAGS = ["--no-enable-prefix-caching", "--kv-cache-memory-bytes", str(1 << 30), "--max-model-len", "2048"]
FLAGS += ["--max-num-seqs", "256"]


def stock_flags(dtype: str) -> list[str]:
    """Without the limit on batched tokens, stock vLLM's warm-up takes many minutes in bfloat16."""
    return ["--dtype", dtype, *(["--max-num-batched-tokens", "512"] if dtype == "bfloat16" else [])]


class Engine:
    def __init__(self, server: Server) -> None:
        self._server, self._draw = server, random.Random(0)
        self._serve(1, 16, 4)

    def _serve(self, requests: int, length: int, tokens: int) -> list[list[float]]:
        """Sends requests together. For each, returns the seconds from then to each piece of its answer."""
        options = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True}
        prompts = [self._draw.choices(range(100, 10000), k=length) for _ in range(requests)]

        def arrivals(prompt: list[int]) -> list[float]:
            with self._server.open("/v1/completions", prompt=prompt, **options) as response:
                pieces = [(time.perf_counter() - start, line) for line in response if line.startswith(b"data: {")]
            if b'"finish_reason":"length"' not in pieces[-1][1]:
                raise RuntimeError(f"a request was cut short: {pieces[-1][1]!r}")
            return [seconds for seconds, _ in pieces]

        with ThreadPoolExecutor(requests) as pool:
            start = time.perf_counter()
            return list(pool.map(arrivals, prompts))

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

    def costs(self) -> Figures:
        """Our cache's pages are mapped on first use, so this fills every block before it reads the peak memory."""
        self._server.post("/v1/completions", prompt=[[100]] * 256, max_tokens=1)
        return {"Engine's peak, GB": self._server.engine_peak_bytes() / 1e9}
