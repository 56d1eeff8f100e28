"""Times cpu-ops and whichever peers are named, back to back, and prints a table for each model.

python -m benchmarks.serving --stock 'source STOCK/env.sh; vllm' --llama-cpp CHECKOUT --plot speed.png
"""

import argparse
import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig

from benchmarks.server import OUR_VLLM, serve
from benchmarks.serving import llama_cpp, report, vllm_server, works
from cpu_ops import active_isa
from cpu_ops._cli.timing.measure import Roofline
from cpu_ops._runtime import machine as _machine

MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-3.3-2b-instruct")

Contestant = vllm_server.Contestant | llama_cpp.Contestant


def contestants(model: str, arguments: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, Contestant]]:
    """Each ends before the next starts, since all would not fit in memory. Ours runs between the two kinds of peer."""
    if arguments.llama_cpp:
        files = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
        for kind in ("bf16", "f16"):
            peer = llama_cpp.Contestant(arguments.llama_cpp, Path(files), kind, torch.get_num_threads(), scratch)
            yield f"llama.cpp, {kind.upper()}", peer
    servers = {report.OURS: (OUR_VLLM, ["--dtype", "bfloat16"])}
    for dtype in arguments.stock_dtype if arguments.stock else ():
        flags = vllm_server.STOCK_BFLOAT16 if dtype == "bfloat16" else ["--dtype", dtype]
        servers[f"Stock vLLM, {dtype}"] = (arguments.stock, flags)
    for name, (command, flags) in servers.items():
        with serve(model, [*vllm_server.FLAGS, *flags], scratch / "server.log", command) as server:
            yield name, vllm_server.Contestant(server, model)


def rounds(work: Callable[[], works.Figures], most: int, seconds: float) -> Iterator[works.Figures]:
    deadline = time.monotonic() + seconds
    for _ in range(most):
        yield work()
        if time.monotonic() > deadline:
            return


def measure(model: str, arguments: argparse.Namespace) -> report.Results:
    sizes, roofline = works.Sizes.of(AutoConfig.from_pretrained(model)), Roofline()
    results: report.Results = defaultdict(lambda: defaultdict(list), {report.OURS: defaultdict(list)})

    def keep(name: str, figures: works.Figures) -> None:
        for key, value in figures.items():
            results[name][key].append(value)

    def limits() -> works.Figures:
        """The best of a few samples, so that a disturbed probe does not flatter us."""
        time.sleep(0.3)  # Idle OpenMP threads spin for a while.
        samples = [(roofline.flops_per_second(torch.bfloat16), roofline.bytes_per_second()) for _ in range(5)]
        time.sleep(0.3)
        return sizes.limits(*map(max, zip(*samples, strict=True)))

    with tempfile.TemporaryDirectory() as scratch:
        for name, contestant in contestants(model, arguments, Path(scratch)):
            for work in (contestant.prefill, contestant.decode, contestant.batch):
                for figures in rounds(work, arguments.rounds, arguments.seconds):
                    keep(name, figures)
                    if name == report.OURS:
                        keep(report.LIMIT, {key: value for key, value in limits().items() if key in figures})
            keep(name, contestant.costs())
    results[report.LIMIT] = results.pop(report.LIMIT)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", nargs="+", default=MODELS)
    parser.add_argument("--rounds", type=int, default=5, help="of each work, for each contestant")
    parser.add_argument("--seconds", type=float, default=90, help="after which a work gets no more rounds")
    parser.add_argument("--stock", metavar="COMMAND", help="a shell command that runs vLLM's own CPU build")
    parser.add_argument("--stock-dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--llama-cpp", type=Path, metavar="CHECKOUT", help=f"its source, with {llama_cpp.PROGRAM}")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="JSON of every round; models in it are not run again")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the results to this file")
    arguments = parser.parse_args()
    if arguments.llama_cpp and not (arguments.llama_cpp / llama_cpp.PROGRAM).is_file():
        parser.error(f"there is no {arguments.llama_cpp / llama_cpp.PROGRAM}; build that target first")

    os.environ.setdefault("CPU_OPS_PROVIDER", "native")  # On a Zen 4, `auto` would take zentorch if it is installed.
    kept = arguments.keep
    models: dict[str, report.Results] = json.loads(kept.read_text()) if kept and kept.exists() else {}
    for model in arguments.model:
        if model not in models:
            models[model] = measure(model, arguments)
        if kept:
            kept.write_text(json.dumps(models))
        print(report.table(Path(model).name, models[model]), end="\n\n", flush=True)
    if arguments.plot:
        machine = f"{torch.get_num_threads()} cores of an {_machine.cpu_name()} ({active_isa()})"
        report.draw({Path(model).name: models[model] for model in arguments.model}, machine, arguments.plot)


if __name__ == "__main__":
    main()
