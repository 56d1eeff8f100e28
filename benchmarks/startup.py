"""Times `vllm serve` from its launch to its first answer: with empty compile caches, and then with those it left.

python -m benchmarks.startup --stock 'source STOCK/env.sh; vllm'
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.scoreboard.vllm_server import FLAGS, stock_flags
from cpu_ops._cli.timing.report import markdown_table
from cpu_ops._cli.timing.rounds import Figures, take_turns
from cpu_ops._cli.timing.server import OUR_VLLM, serve


def two_starts(model: str, command: str, flags: list[str]) -> Figures:
    figures = {}
    with tempfile.TemporaryDirectory() as caches:
        env = {"VLLM_CACHE_ROOT": f"{caches}/vllm", "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor", "TMPDIR": caches}
        for name in ("First start", "Second start"):
            start = time.monotonic()
            with serve(model, [*FLAGS, *flags], Path(caches, "server.log"), command, env) as server:
                server.post("/v1/completions", prompt="Hello", max_tokens=4, ignore_eos=True)
                figures[name] = time.monotonic() - start
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--stock", metavar="COMMAND", help="a shell command that runs vLLM's own CPU build")
    parser.add_argument("--stock-dtype", default="bfloat16")
    arguments = parser.parse_args()
    model = arguments.model
    if not Path(model).is_dir():  # So that no start includes the download.
        model = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])

    contestants = {"cpu-ops": functools.partial(two_starts, model, OUR_VLLM, ["--dtype", "bfloat16"])}
    if arguments.stock:
        flags = stock_flags(arguments.stock_dtype)
        contestants["Stock vLLM"] = functools.partial(two_starts, model, arguments.stock, flags)
    print(markdown_table("Seconds", take_turns(contestants, arguments.rounds)))


if __name__ == "__main__":
    main()
