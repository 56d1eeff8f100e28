"""Times cpu-ops and whichever peers are named, back to back, and prints a table for each model.

python -m benchmarks.serving --stock 'source STOCK/env.sh; vllm' --llama-cpp CHECKOUT --plot speed.png
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig

from benchmarks.server import OUR_VLLM, serve
from benchmarks.serving import llama_cpp, report, vllm_server, workloads
from cpu_ops import active_isa
from cpu_ops._cli.timing.roofline import Roofline, claim_cores
from cpu_ops._cli.timing.rounds import Figures, Samples, settle, take_turns
from cpu_ops._runtime import machine

MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-3.3-2b-instruct")

Engine = vllm_server.Engine | llama_cpp.Engine


def engines(model: str, arguments: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, Engine]]:
    """Starts one engine at a time, since they would not all fit in memory.

    Ours runs between the two kinds of peer, which keeps it close in time to both.
    """
    if arguments.llama_cpp:
        files = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
        for kind in ("bf16", "f16"):
            peer = llama_cpp.Engine(arguments.llama_cpp, Path(files), kind, torch.get_num_threads(), scratch)
            yield f"llama.cpp, {kind.upper()}", peer
    servers = {report.OURS: (OUR_VLLM, ["--dtype", "bfloat16"])}
    for dtype in arguments.stock_dtype if arguments.stock else ():
        flags = vllm_server.STOCK_BFLOAT16 if dtype == "bfloat16" else ["--dtype", dtype]
        servers[f"Stock vLLM, {dtype}"] = (arguments.stock, flags)
    for name, (command, flags) in servers.items():
        with serve(model, [*vllm_server.FLAGS, *flags], scratch / "server.log", command) as server:
            yield name, vllm_server.Engine(server, model)


def measure(model: str, arguments: argparse.Namespace) -> report.Results:
    sizes, roofline = workloads.Sizes.of(AutoConfig.from_pretrained(model)), Roofline()

    def limits() -> Figures:
        """Takes the best of a few probes, since a disturbed one would make our share look larger than it is."""
        settle()
        probes = [(roofline.flops_per_second(torch.bfloat16), roofline.bytes_per_second()) for _ in range(5)]
        settle()
        return sizes.limits(*map(max, zip(*probes, strict=True)))

    results: report.Results = {report.OURS: {}}
    limit: Samples = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, engine in engines(model, arguments, Path(scratch)):
            for workload in (engine.prefill, engine.decode, engine.batch):
                contestants = {name: workload, report.LIMIT: limits} if name == report.OURS else {name: workload}
                samples = take_turns(contestants, arguments.rounds, seconds=arguments.seconds)
                results.setdefault(name, {}).update(samples[name])
                if name == report.OURS:
                    limit |= {figure: samples[report.LIMIT][figure] for figure in samples[name]}
            results[name] |= {figure: [value] for figure, value in engine.costs().items()}
    return results | {report.LIMIT: limit}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", nargs="+", default=MODELS)
    parser.add_argument("--rounds", type=int, default=5, help="of each workload, for each engine")
    parser.add_argument("--seconds", type=float, default=90, help="after which a workload gets no more rounds")
    parser.add_argument("--stock", metavar="COMMAND", help="a shell command that runs vLLM's own CPU build")
    parser.add_argument("--stock-dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--llama-cpp", type=Path, metavar="CHECKOUT", help=f"its source, with {llama_cpp.PROGRAM}")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="JSON of every round; models in it are not run again")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the results to this file")
    arguments = parser.parse_args()
    if arguments.llama_cpp and not (arguments.llama_cpp / llama_cpp.PROGRAM).is_file():
        parser.error(f"there is no {arguments.llama_cpp / llama_cpp.PROGRAM}; build that target first")

    claim_cores()
    kept = arguments.keep
    models: dict[str, report.Results] = json.loads(kept.read_text()) if kept and kept.exists() else {}
    for model in arguments.model:
        if model not in models:
            models[model] = measure(model, arguments)
        if kept:
            kept.write_text(json.dumps(models))
        print(report.table(Path(model).name, models[model]), end="\n\n", flush=True)
    if arguments.plot:
        host = f"{torch.get_num_threads()} cores of an {machine.cpu_name()} ({active_isa()})"
        report.draw({Path(model).name: models[model] for model in arguments.model}, host, arguments.plot)


if __name__ == "__main__":
    main()
