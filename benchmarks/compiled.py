"""A model from Transformers under torch.compile, with cpu-ops and with its peers, taking turns in one run.

Each variant has a process of its own, since back ends and freezing change global state. All compile first, and then one
at a time is timed, round after round: a prompt, and greedy decoding after it.
"""

import argparse
import multiprocessing
import statistics
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch


@dataclass(frozen=True)
class Variant:
    backend: str
    prepack: bool = False
    freezing: bool = False
    mode: str | None = None


VARIANTS = {
    "prepacked": Variant("cpu_ops", prepack=True),
    "plain": Variant("cpu_ops"),
    "frozen": Variant("cpu_ops", freezing=True),
    "inductor": Variant("inductor"),
    "inductor-best": Variant("inductor", freezing=True, mode="max-autotune"),
    "zentorch": Variant("zentorch", freezing=True),
}


def _load(variant: Variant, arguments: argparse.Namespace) -> Any:
    from torch._inductor import config
    from transformers import AutoModelForCausalLM

    import cpu_ops

    if variant.backend == "zentorch":
        __import__("zentorch")
    config.freezing = variant.freezing
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, arguments.dtype)).eval()
    options: dict[str, Any] = {"mode": variant.mode} if variant.mode else {}
    return torch.compile(cpu_ops.prepack(model) if variant.prepack else model, backend=variant.backend, **options)


@torch.no_grad()
def _serve(pipe: Connection, variant: Variant, arguments: argparse.Namespace) -> None:
    from transformers import DynamicCache

    from cpu_ops import _machine, _threads

    model = _load(variant, arguments)
    prompt = torch.randint(1000, (1, arguments.prompt), generator=torch.Generator().manual_seed(0))

    def generate(steps: int) -> tuple[float, float]:
        tokens, cache, times = prompt, DynamicCache(config=model.config), []
        for step in range(steps + 1):
            for layer in cache.layers if step == 1 else ():  # Or the first length would get a graph of its own.
                for tensor in (layer.keys, layer.values):
                    torch._dynamo.maybe_mark_dynamic(tensor, 2)
            start = time.perf_counter()
            tokens = model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
            times.append(time.perf_counter() - start)
        return arguments.prompt / times[0], steps / sum(times[1:])

    generate(3)
    _threads.bind(_machine.cores(_machine.allowed_cpus()))  # Only now, since compilers would inherit it.
    pipe.send(None)
    while pipe.recv():
        pipe.send(generate(arguments.steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="+", choices=VARIANTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in arguments.variants:
        pipes[name], theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, VARIANTS[name], arguments)).start()
        theirs.close()
    try:
        for pipe in pipes.values():
            pipe.recv()
        rates: dict[str, list[tuple[float, float]]] = {name: [] for name in pipes}
        for _ in range(arguments.rounds):
            for name, pipe in pipes.items():
                time.sleep(0.3)  # Idle OpenMP threads spin for a while.
                pipe.send(True)
                rates[name].append(pipe.recv())
    finally:
        for process in multiprocessing.active_children():
            process.terminate()
    for name, runs in rates.items():
        prefill, decode = (
            f"{statistics.median(x):.1f} ({min(x):.1f} to {max(x):.1f})" for x in zip(*runs, strict=True)
        )
        print(f"{name}: prefill {prefill}, decode {decode} tokens/s")


if __name__ == "__main__":
    main()
