"""Serving speed and memory, of cpu-ops and of whichever peers are named, back to back.

python -m benchmarks.serving --stock 'source STOCK/env.sh; vllm'
"""

import argparse
import json
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from benchmarks.server import LOOPBACK_ONLY, OUR_VLLM, Server, serve
from benchmarks.turns import report

SHARED = ["--no-enable-prefix-caching", "--kv-cache-memory-bytes", str(1 << 30), "--max-model-len", "2048"]
SHARED += ["--max-num-seqs", "256"]

# Without this, stock vLLM's warm-up in bfloat16 takes minutes.
STOCK_BFLOAT16 = ["--dtype", "bfloat16", "--max-num-batched-tokens", "512"]


def bench(server: Server, model: str, prompts: int, seed: int) -> dict[str, float]:
    """One `vllm bench serve`, of prompts with 128 tokens in and 32 out that all arrive at once."""
    result = server.log.with_suffix(".json")
    command = (
        f"{OUR_VLLM} bench serve --host 127.0.0.1 --port {server.port} --model {shlex.quote(model)} --seed {seed} "
        f"--dataset-name random --random-input-len 128 --random-output-len 32 --ignore-eos --temperature 0 "
        f"--num-prompts {prompts} --disable-tqdm --save-result --result-filename {shlex.quote(str(result))}"
    )
    subprocess.run(shlex.split(command), check=True, capture_output=True, env={**os.environ, **LOOPBACK_ONLY})
    figures = json.loads(result.read_text())
    if figures["completed"] != prompts:
        raise RuntimeError(f"only {figures['completed']} of {prompts} requests were served; see {server.log}")
    return figures


def peak_with_a_full_cache(server: Server) -> int:
    """Each request takes a block, and cpu-ops takes pages only as they are used."""
    server.post("/v1/completions", prompt=["Hello"] * 256, max_tokens=3, ignore_eos=True)
    return server.engine_peak_bytes()


def measure(vllm: str, model: str, arguments: list[str], rounds: int, log: Path) -> dict[str, list[float]]:
    with serve(model, [*SHARED, *arguments], log, vllm) as server:
        server.post("/v1/completions", prompt="Hello", max_tokens=4)
        return {
            "total_16x128_32": [bench(server, model, 16, seed)["total_token_throughput"] for seed in range(rounds)],
            "decode_1": [1000 / bench(server, model, 1, seed)["mean_tpot_ms"] for seed in range(rounds)],
            "engine_peak_gb": [peak_with_a_full_cache(server) / 1e9],
            "start_seconds": [server.start_seconds],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stock", metavar="COMMAND", help="a shell command that runs vLLM's own CPU build")
    parser.add_argument("--llama-cpp", metavar="COMMAND", help="one that prints total_16x128_32 and decode_1 as JSON")
    arguments = parser.parse_args()

    servers = {"cpu-ops, bfloat16": (OUR_VLLM, ["--dtype", "bfloat16"])}
    if arguments.stock:
        servers["stock vLLM, float32"] = (arguments.stock, ["--dtype", "float32"])
        servers["stock vLLM, bfloat16"] = (arguments.stock, STOCK_BFLOAT16)
    if arguments.llama_cpp:
        runs = [
            json.loads(subprocess.check_output(["bash", "-c", arguments.llama_cpp])) for _ in range(arguments.rounds)
        ]
        report("llama.cpp", {key: [run[key] for run in runs] for key in ("total_16x128_32", "decode_1")})
    folder = Path(tempfile.mkdtemp(prefix="cpu-ops-serving-"))
    for i, (name, (vllm, flags)) in enumerate(servers.items()):
        report(name, measure(vllm, arguments.model, flags, arguments.rounds, folder / f"server-{i}.log"))


if __name__ == "__main__":
    main()
