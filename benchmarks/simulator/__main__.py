"""Checks the simulator against real decode steps on this machine, and then simulates a large one.

python -m benchmarks.simulator --cores 96 --nodes 4
"""

import argparse
import functools
import os
import statistics
from typing import Any

import torch
from torch import set_num_threads  # An engine replaces torch's attribute with a function that does nothing.
from transformers import AutoConfig, LlamaConfig

from benchmarks import engine
from benchmarks.scoreboard.workloads import Sizes
from benchmarks.simulator.prediction import Hardware, predict, program
from cpu_ops._cli.timing.report import markdown_table
from cpu_ops._cli.timing.roofline import Roofline
from cpu_ops._cli.timing.rounds import Figures, medians, settle, take_turns

REQUESTS = (1, 32)
PROMPT, STEPS = 16, 8  # Of the real requests.
_LLAMA_3: dict[str, Any] = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "Llama 3.1 8B": LlamaConfig(**_LLAMA_3, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32),
    "Llama 3.2 1B": LlamaConfig(**_LLAMA_3, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16),
}


def probe(roofline: Roofline, threads: int) -> Figures:
    """The peak and the bandwidth of that many threads of this machine. torch is left with that many."""
    set_num_threads(threads)
    return {
        "flops": max(roofline.flops_per_second(torch.bfloat16) for _ in range(3)),
        "bandwidth": statistics.median(roofline.bytes_per_second() for _ in range(5)),
    }


def compare_with_engine(timer: engine.StepTimer, config: Any, roofline: Roofline, cores: int, requests: int) -> Figures:
    """One round of a real step and its prediction. Of the real one, the prediction takes only the engine's own time."""
    core_bandwidth, node_bandwidth = probe(roofline, 1)["bandwidth"], probe(roofline, cores)["bandwidth"]
    timer.forget_recordings()  # They keep their number of threads.
    real = timer.measure(requests, STEPS, PROMPT)
    settle()
    kernels = predict(Hardware(cores, 1, core_bandwidth, node_bandwidth, 1e-6), config, requests, PROMPT + STEPS // 2)
    predicted = 1e3 * kernels["seconds"] + real[engine.OUTSIDE]
    return real | {"Predicted, ms": predicted, "Predicted over real": predicted / real[engine.WHOLE]}


def simulate(arguments: argparse.Namespace, roofline: Roofline, config: Any, requests: int, outside: float) -> Figures:
    core, cores, nodes = probe(roofline, 1), arguments.cores, arguments.nodes
    hardware = Hardware(cores, nodes, core["bandwidth"], arguments.node_bandwidth * 1e9, arguments.barrier * 1e-6)
    kernels = predict(hardware, config, requests, arguments.context)
    bandwidth = min(nodes * hardware.node_bandwidth, cores * hardware.core_bandwidth)
    limit = Sizes.of(config).step_seconds(requests, 1, arguments.context, cores * core["flops"], bandwidth)
    seconds = kernels["seconds"] + outside
    return {
        "Step, ms": 1e3 * seconds,
        "Limit, ms": 1e3 * limit,
        "Share, %": 100 * limit / seconds,
        "Serial, ms": 1e3 * (kernels["serial"] + outside),
        "Barriers, ms": 1e3 * kernels["barriers"],
        "Staging, ms": 1e3 * kernels["staging"],
        "Busiest node, GB": kernels["busiest_node_bytes"] / 1e9,
        "Remote, GB": kernels["remote_bytes"] / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="the one that really runs")
    parser.add_argument("--cores", type=int, default=96)
    parser.add_argument("--nodes", type=int, default=4)
    parser.add_argument("--node-bandwidth", type=float, default=130, metavar="GB/S")
    parser.add_argument("--barrier", type=float, default=5, metavar="MICROSECONDS")
    parser.add_argument("--context", type=int, default=512, help="the tokens of each simulated request")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.nodes < 1 or arguments.cores < 1 or arguments.cores % arguments.nodes:
        parser.error("--cores must be a positive multiple of --nodes")

    program()
    os.environ["CPU_OPS_COMPRESS"] = "off"  # The simulator has only packed weights.
    timer, config, roofline = engine.StepTimer(arguments.model), AutoConfig.from_pretrained(arguments.model), Roofline()
    cores = torch.get_num_threads()
    cases = {
        f"Cores {count}, requests {requests}": functools.partial(
            compare_with_engine, timer, config, roofline, count, requests
        )
        for count in sorted({1, cores})
        for requests in REQUESTS
    }
    here = take_turns(cases, arguments.rounds)
    print(markdown_table("This machine", here), end="\n\n", flush=True)

    outside = {n: medians(here[f"Cores {cores}, requests {n}"])[engine.OUTSIDE] / 1e3 for n in REQUESTS}
    cases = {
        f"{name}, requests {n}": functools.partial(simulate, arguments, roofline, shape, n, outside[n])
        for name, shape in SHAPES.items()
        for n in REQUESTS
    }
    print(markdown_table("Simulated", take_turns(cases, arguments.rounds)))


if __name__ == "__main__":
    main()
