"""Runs the workloads on a vLLM server, through HTTP."""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.scoreboard import streaming
from cpu_ops._cli.timing.server import Server

FLAGS = ["--no-enable-prefix-caching", "--kv-cache-memory-bytes", str(1 << 30), "--max-model-len", "4096"]
FLAGS += ["--max-num-seqs", "256"]


def stock_flags(dtype: str) -> list[str]:
    """Without the limit on batched tokens, stock vLLM's warm-up takes many minutes in bfloat16."""
    return ["--dtype", dtype, *(["--max-num-batched-tokens", "512"] if dtype == "bfloat16" else [])]


class Engine(streaming.Engine):
    def __init__(self, server: Server) -> None:
        self._server = server
        super().__init__()

    def arrivals(self, prompts: list[list[int]], tokens: int) -> list[list[float]]:
        options = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True}

        def stream(prompt: list[int]) -> list[float]:
            with self._server.open("/v1/completions", prompt=prompt, **options) as response:
                pieces = [(time.perf_counter() - start, line) for line in response if line.startswith(b"data: {")]
            if b'"finish_reason":"length"' not in pieces[-1][1]:
                raise RuntimeError(f"a request was cut short: {pieces[-1][1]!r}")
            return [seconds for seconds, _ in pieces]

        with ThreadPoolExecutor(len(prompts)) as pool:
            start = time.perf_counter()
            return list(pool.map(stream, prompts))

    def peak_bytes(self) -> int:
        """Our cache's pages are mapped on first use, so this fills every block before it reads the peak memory."""
        self._server.post("/v1/completions", prompt=[[100]] * 256, max_tokens=1)
        return self._server.engine_peak_bytes()
