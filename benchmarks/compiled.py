"""Times a Transformers model under torch.compile, with our back end and with its peers.

The variants take turns. The figures are tokens a second for one prompt, and for greedy decoding after it.
"""

import argparse
import shlex
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch

import cpu_ops
from benchmarks.turns import answer_turns, compare
from cpu_ops._cli.timing.roofline import claim_cores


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

    if variant.backend == "zentorch":
        __import__("zentorch")
    config.freezing = variant.freezing
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, arguments.dtype)).eval()
    options: dict[str, Any] = {"mode": variant.mode} if variant.mode else {}
    return torch.compile(cpu_ops.prepack(model) if variant.prepack else model, backend=variant.backend, **options)


@torch.no_grad()
def _run_contestant(variant: Variant, arguments: argparse.Namespace) -> None:
    from transformers import DynamicCache

    claim_cores()
    model = _load(variant, arguments)
    prompt = torch.randint(1000, (1, arguments.prompt), generator=torch.Generator().manual_seed(0))

    def generate(steps: int) -> dict[str, float]:
        tokens, cache, times = prompt, DynamicCache(config=model.config), []
        for step in range(steps + 1):
            # Mark the cache's length as dynamic, or the first decode step would be compiled for its length alone.
            for layer in cache.layers if step == 1 else ():
                for tensor in (layer.keys, layer.values):
                    torch._dynamo.maybe_mark_dynamic(tensor, 2)
            start = time.perf_counter()
            tokens = model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
            times.append(time.perf_counter() - start)
        return {"prefill": arguments.prompt / times[0], "decode": steps / sum(times[1:])}

    generate(3)
    answer_turns(lambda: generate(arguments.steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="+", choices=VARIANTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--contest", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contest:
        _run_contestant(VARIANTS[arguments.contest], arguments)
    else:
        command = shlex.join([sys.executable, "-m", "benchmarks.compiled", *sys.argv[1:]])
        compare({name: f"{command} --contest {name}" for name in arguments.variants}, arguments.rounds)


if __name__ == "__main__":
    main()
