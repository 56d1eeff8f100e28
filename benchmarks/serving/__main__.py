"""Times cpu-ops and whichever peers are named, in turns, and prints a table for each model.

python -m benchmarks.serving --stock 'source STOCK/env.sh; vllm' --llama-cpp CHECKOUT --plot speed.png
python -m benchmarks.serving --gguf Q4_K_M --llama-cpp CHECKOUT --ik-llama-cpp CHECKOUT
"""

import argparse
import contextlib
import functools
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from benchmarks import gguf_files
from benchmarks.server import NO_SPECULATION, OUR_VLLM, serve
from benchmarks.serving import llama_cpp, openvino_genai, report, streaming, vllm_server, workloads
from cpu_ops import active_isa, pack_weight
from cpu_ops._cli.timing.roofline import Roofline, claim_cores
from cpu_ops._cli.timing.rounds import Contestant, Figures, settle, take_turns
from cpu_ops._runtime import machine

MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-3.3-2b-instruct")

Engine = streaming.Engine | llama_cpp.Engine


def start_engines(model: str, arguments: argparse.Namespace, stack: contextlib.ExitStack) -> dict[str, Engine]:
    """Starts all the contestants, ours first. The servers stay in memory together until `stack` closes."""
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    ours = str(gguf_files.make(arguments.llama_cpp, model, arguments.gguf)) if arguments.gguf else model
    servers = {report.OURS: (ours, OUR_VLLM, ["--dtype", "bfloat16"])}
    for dtype in arguments.stock_dtype if arguments.stock else ():
        servers[f"Stock vLLM, {dtype}"] = (model, arguments.stock, vllm_server.stock_flags(dtype))
    if arguments.stock_zen:
        servers["Stock vLLM with zentorch"] = (model, arguments.stock_zen, vllm_server.stock_flags("bfloat16"))
    engines: dict[str, Engine] = {}
    for name, (served, command, flags) in servers.items():
        server = serve(served, [*vllm_server.FLAGS, *flags], scratch / f"{name}.log", command, NO_SPECULATION)
        engines[name] = vllm_server.Engine(stack.enter_context(server))
    kinds = [arguments.gguf] if arguments.gguf else [kind.upper() for kind in arguments.llama_cpp_type]
    for kind in kinds if arguments.llama_cpp else ():
        file, threads = gguf_files.make(arguments.llama_cpp, model, kind), torch.get_num_threads()
        engines[f"llama.cpp, {kind}"] = llama_cpp.Engine(arguments.llama_cpp, file, threads)
        if arguments.ik_llama_cpp:
            engines[f"ik_llama.cpp, {kind}"] = llama_cpp.Engine(arguments.ik_llama_cpp, file, threads, "-rtr")
    if arguments.openvino:
        kind = arguments.gguf or "F16"
        file = gguf_files.make(arguments.llama_cpp, model, kind)
        engines[f"OpenVINO GenAI, {kind}"] = stack.enter_context(openvino_genai.start(arguments.openvino, file))
    return engines


def bytes_per_weight(files: Path, gguf: Path | None) -> float:
    """What a checkpoint's matrices take once they are packed, and so perhaps compressed, or else in its GGUF file."""
    held = weights = 0
    for path in files.glob("*.safetensors"):
        for matrix in (tensor for tensor in load_file(path).values() if tensor.dim() == 2):
            held, weights = held + (0 if gguf else pack_weight(matrix.bfloat16()).nbytes), weights + matrix.numel()
    return (gguf.stat().st_size if gguf else held) / weights


def measure(model: str, arguments: argparse.Namespace) -> report.Results:
    files = gguf_files.checkpoint(model)
    gguf = gguf_files.make(arguments.llama_cpp, model, arguments.gguf) if arguments.gguf else None
    sizes, roofline = workloads.Sizes.of(AutoConfig.from_pretrained(files), bytes_per_weight(files, gguf)), Roofline()

    def limits() -> Figures:
        """Takes the best of a few probes, since a disturbed one would make our share look larger than it is."""
        probes = [(roofline.flops_per_second(torch.bfloat16), roofline.bytes_per_second()) for _ in range(5)]
        figures = sizes.limits(*map(max, zip(*probes, strict=True)))
        # A GGUF file runs on int8 instructions, whose peak has no probe. One request's decode needs only the bandwidth.
        return {workloads.DECODE_ONE: figures[workloads.DECODE_ONE]} if gguf else figures

    def settled(contestant: Contestant) -> Figures:
        settle()
        return contestant()

    with contextlib.ExitStack() as stack:
        engines = start_engines(model, arguments, stack)
        results: report.Results = {name: {} for name in (*engines, report.LIMIT)}
        for workload in ("prefill", "decode", "batch"):
            contestants = {report.LIMIT: limits} | {name: getattr(engine, workload) for name, engine in engines.items()}
            turns = {name: functools.partial(settled, contestant) for name, contestant in contestants.items()}
            samples = take_turns(turns, arguments.rounds, seconds=arguments.seconds)
            for name, figures in samples.items():
                results[name] |= {figure: figures.get(figure, []) for figure in samples[report.OURS]}
        for name, engine in engines.items():
            results[name] |= {figure: [value] for figure, value in engine.costs().items()}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", nargs="+", default=MODELS)
    parser.add_argument("--rounds", type=int, default=5, help="of each workload, for each engine")
    parser.add_argument("--seconds", type=float, default=90, help="after which a workload gets no more rounds")
    parser.add_argument("--stock", metavar="COMMAND", help="a shell command that runs vLLM's own CPU build")
    parser.add_argument("--stock-dtype", nargs="+", default=["float32", "bfloat16"], help="each is a server")
    parser.add_argument("--stock-zen", metavar="COMMAND", help="as --stock, in an environment that has zentorch too")
    parser.add_argument("--llama-cpp", type=Path, metavar="CHECKOUT", help=f"its source, with {llama_cpp.PROGRAM}")
    parser.add_argument("--llama-cpp-type", nargs="+", default=["bf16", "f16"])
    parser.add_argument("--ik-llama-cpp", type=Path, metavar="CHECKOUT", help="likewise; it runs the same files")
    parser.add_argument("--openvino", type=Path, metavar="PYTHON", help="one with openvino-genai; for Llamas alone")
    parser.add_argument("--gguf", metavar="TYPE", help="cpu-ops and both of those run a file of a type such as Q4_K_M")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="JSON of every round; models in it are not run again")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the results to this file")
    arguments = parser.parse_args()
    for checkout in filter(None, (arguments.llama_cpp, arguments.ik_llama_cpp)):
        if not (checkout / llama_cpp.PROGRAM).is_file():
            parser.error(f"there is no {checkout / llama_cpp.PROGRAM}; build that target first")
    if (arguments.gguf or arguments.ik_llama_cpp or arguments.openvino) and not arguments.llama_cpp:
        parser.error("--gguf, --ik-llama-cpp and --openvino need --llama-cpp, whose converter makes the files")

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
