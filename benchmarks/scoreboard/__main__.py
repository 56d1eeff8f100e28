"""Times cpu-ops and whichever peers are named, in turns, and saves every round in a JSON file for this CPU.

python -m benchmarks.scoreboard --stock 'source STOCK/env.sh; vllm' --llama-cpp CHECKOUT --ik-llama-cpp CHECKOUT \\
  --openvino PYTHON

A board is one model in 16 bits or in 4, or one encoder, or the library against the server. One that is timed
again replaces the saved one. `python -m benchmarks.scoreboard.publish` then rewrites the docs.
"""

import argparse
import contextlib
import functools
import itertools
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from benchmarks import gguf_files
from benchmarks.scoreboard import (
    contestants,
    embeddings,
    library,
    llama_cpp,
    random_models,
    report,
    vllm_server,
    workloads,
)
from cpu_ops import active_isa, pack_weight
from cpu_ops._cli.timing.roofline import Roofline, claim_cores
from cpu_ops._cli.timing.rounds import Contestant, Figures, settle, take_turns
from cpu_ops._runtime import machine
from cpu_ops._runtime.library import ops

_BOARDS = ("16", "4", "generate", "float32", "int8", "served")
_WORKLOADS = ("prefill", "decode", "batch", "long")


def _limits(model: str) -> Contestant:
    """The fastest that the machine could serve the model in bfloat16, with weights as large as our packed ones."""
    files = gguf_files.checkpoint(model)
    held = weights = 0
    for path in files.glob("*.safetensors"):
        for matrix in (tensor for tensor in load_file(path).values() if tensor.dim() == 2):
            held, weights = held + pack_weight(matrix.bfloat16()).nbytes, weights + matrix.numel()
    sizes, roofline = workloads.Sizes.of(AutoConfig.from_pretrained(files), held / weights), Roofline()

    def limits() -> Figures:
        """Takes the best of a few probes, since a disturbed one would make our share look larger than it is."""
        probes = [(roofline.flops_per_second(torch.bfloat16), roofline.bytes_per_second()) for _ in range(5)]
        return sizes.limits(*map(max, zip(*probes, strict=True)))

    return limits


def _settled(contestant: Contestant) -> Figures:
    settle()
    return contestant()


def measure(model: str, bits: int, arguments: argparse.Namespace) -> report.Board:
    model = random_models.resolve(model)
    has_limit = bits == 16 and workloads.is_dense(AutoConfig.from_pretrained(gguf_files.checkpoint(model)))
    limits = {report.LIMIT: _limits(model)} if has_limit else {}
    with contextlib.ExitStack() as stack:
        engines = contestants.start(model, bits, arguments, stack)
        board: report.Board = {name: {} for name in (*engines, *limits)}
        for workload in arguments.workloads:
            runs = {name: getattr(engine, workload) for name, engine in engines.items()} | limits
            turns = {name: functools.partial(_settled, run) for name, run in runs.items()}
            samples = take_turns(turns, arguments.rounds, seconds=arguments.seconds)
            timed = samples[next(iter(engines))]
            for name, figures in samples.items():
                board[name] |= {figure: values for figure, values in figures.items() if figure in timed}
        for name, engine in engines.items():
            if isinstance(engine, vllm_server.Engine):
                board[name][workloads.PEAK] = [engine.peak_bytes() / 1e9]
    return board


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add(
        "--model",
        nargs="+",
        default=["HuggingFaceTB/SmolLM2-360M-Instruct"],
        help=f"also {', '.join(random_models.CONFIGS)}",
    )
    add("--encoder", nargs="+", choices=embeddings.MODELS, default=list(embeddings.MODELS))
    add(
        "--boards",
        nargs="+",
        choices=_BOARDS,
        default=_BOARDS,
        help="the first three are for --model, the rest for --encoder",
    )
    add("--workloads", nargs="+", choices=_WORKLOADS, default=_WORKLOADS)
    add("--rounds", type=int, default=5, help="of each workload, for each engine")
    add("--seconds", type=float, default=30, help="after which a workload gets no more rounds")
    add("--stock", metavar="COMMAND", help="a shell command that runs vLLM's own CPU build")
    add("--stock-zen", metavar="COMMAND", help="as --stock, in an environment that has zentorch too")
    add("--llama-cpp", type=Path, metavar="CHECKOUT", help=f"its source, with {llama_cpp.PROGRAM} and llama-quantize")
    add("--ik-llama-cpp", type=Path, metavar="CHECKOUT", help="likewise; it runs the same files")
    add("--gguf", nargs="+", default=["Q4_K_M", "Q4_0"], metavar="TYPE", help="the files of 4 bits; we run the first")
    add("--openvino", type=Path, metavar="PYTHON", help="one with openvino-genai, nncf, onnx and onnxruntime")
    add("--results", type=Path, metavar="JSON", help="by default, this CPU's file in benchmarks/scoreboard/results")
    arguments = parser.parse_args()
    for checkout in filter(None, (arguments.llama_cpp, arguments.ik_llama_cpp)):
        if not (checkout / llama_cpp.PROGRAM).is_file():
            parser.error(f"there is no {checkout / llama_cpp.PROGRAM}; build that target first")
    if (arguments.ik_llama_cpp or arguments.openvino) and not arguments.llama_cpp and {"16", "4"} & {*arguments.boards}:
        parser.error("--ik-llama-cpp and --openvino need --llama-cpp, whose converter makes the files")
    return arguments


def main() -> None:
    arguments = _parse()
    claim_cores()
    path = arguments.results or report.RESULTS / f"{ops._tuning_name()}.json"
    host = f"{torch.get_num_threads()} cores of an {machine.cpu_name()} ({active_isa()})"
    boards = {
        f"{Path(model).name}, {bits} bits": functools.partial(measure, model, int(bits), arguments)
        for model in arguments.model
        for bits in arguments.boards
        if bits.isdigit()
    }
    for model in arguments.model if "generate" in arguments.boards else ():
        boards[f"{Path(model).name}, generate"] = functools.partial(library.measure_generating, model, arguments.rounds)
    for model, kind in itertools.product(arguments.encoder, arguments.boards):
        title = f"{Path(model).name}, {kind}"
        if kind in ("float32", "int8"):
            boards[title] = functools.partial(embeddings.measure, model, kind, arguments.openvino, arguments.rounds)
        elif kind == "served" and "MiniLM" in model:
            boards[title] = functools.partial(library.measure_serving, model, arguments.rounds)
    for title, run in boards.items():
        board = run()
        report.save(path, host, title, board)
        print(report.table(title, board), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
