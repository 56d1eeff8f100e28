"""Runs the workloads on a vLLM server, through HTTP."""

import itertools
import json
import os
import shlex
import subprocess
import time

from benchmarks.server import LOOPBACK_ONLY, OUR_VLLM, Server
from benchmarks.serving import workloads
from benchmarks.serving.workloads import OUTPUT, PROMPT, REQUESTS
from cpu_ops._cli.timing.rounds import Figures

FLAGS = ["--no-enable-prefix-caching", "--kv-cache-memory-bytes", str(1 << 30), "--max-model-len", "2048"]
FLAGS += ["--max-num-seqs", "256"]

# Without the limit on batched tokens, stock vLLM's warm-up takes many minutes in bfloat16.
STOCK_BFLOAT16 = ["--dtype", "bfloat16", "--max-num-batched-tokens", "512"]


class Engine:
    def __init__(self, server: Server, model: str) -> None:
        self._server, self._model, self._seeds = server, model, itertools.count()
        self._arrivals(16, 4)

    def _arrivals(self, length: int, tokens: int) -> list[float]:
        """Seconds from sending a request to each piece of its answer."""
        options = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True}
        start = time.perf_counter()
        with self._server.open("/v1/completions", prompt=list(range(100, 100 + length)), **options) as response:
            return [time.perf_counter() - start for line in response if line.startswith(b"data: {")]

    def prefill(self) -> Figures:
        return {workloads.PREFILL: workloads.LONG_PROMPT / self._arrivals(workloads.LONG_PROMPT, 1)[0]}

    def decode(self) -> Figures:
        arrivals = self._arrivals(PROMPT, OUTPUT)
        return {workloads.DECODE_ONE: (OUTPUT - 1) / (arrivals[-1] - arrivals[0])}

    def batch(self) -> Figures:
        result = self._server.log.with_suffix(".json")
        command = (
            f"{OUR_VLLM} bench serve --host 127.0.0.1 --port {self._server.port} --model {shlex.quote(self._model)} "
            f"--dataset-name random --random-input-len {PROMPT} --random-output-len {OUTPUT} --num-prompts {REQUESTS} "
            f"--seed {next(self._seeds)} --ignore-eos --temperature 0 --disable-tqdm "
            f"--save-result --save-detailed --result-filename {shlex.quote(str(result))}"
        )
        subprocess.run(shlex.split(command), check=True, capture_output=True, env={**os.environ, **LOOPBACK_ONLY})
        figures = json.loads(result.read_text())
        if figures["completed"] != REQUESTS:
            raise RuntimeError(
                f"only {figures['completed']} of {REQUESTS} requests were served; see {self._server.log}"
            )
        # Time the request whose first token came last, since no other request's prefill interrupts its decode.
        _, gaps = max(zip(figures["ttfts"], figures["itls"], strict=True))
        return {
            workloads.DECODE_MANY: REQUESTS * (OUTPUT - 1) / sum(gaps),
            workloads.SERVE: figures["total_token_throughput"],
        }

    def costs(self) -> Figures:
        """Start-up time and peak memory. Our cache's pages are mapped on first use, so this fills every block first."""
        self._server.post("/v1/completions", prompt=[[100]] * 256, max_tokens=1)
        return {
            "Start, seconds": self._server.start_seconds,
            "Engine's peak, GB": self._server.engine_peak_bytes() / 1e9,
        }
