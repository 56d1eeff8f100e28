"""Times the fixed cost of a decode step in vLLM's engine, with replay and without. The two take turns.

python -m benchmarks.step                                  # 32 layers with next to no weights.
python -m benchmarks.step --model HuggingFaceTB/SmolLM2-360M-Instruct

"Outside the kernels" is all of a step but its linear, MoE and attention ops, as torch's profiler sees it. So it
includes the profiler's own cost.
"""

import argparse
import functools
import os
import shlex
import statistics
import sys
import tempfile
import time
from typing import Any

from benchmarks.server import LOOPBACK_ONLY, NO_SPECULATION
from benchmarks.turns import answer_turns, compare

_KERNELS = ("linear", "moe", "paged_attention")
WHOLE, OUTSIDE = "Step, ms", "Outside the kernels, ms"


def _save_weightless_model(folder: str) -> None:
    import transformers

    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 32}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=1, num_key_value_heads=1)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)


class StepTimer:
    """An engine in this process."""

    def __init__(self, model: str) -> None:
        os.environ.update(LOOPBACK_ONLY | NO_SPECULATION, VLLM_ENABLE_V1_MULTIPROCESSING="0")
        import vllm

        options: Any = {"enable_prefix_caching": False, "kv_cache_memory_bytes": 1 << 29, "max_model_len": 1024}
        self._llm = vllm.LLM(model, skip_tokenizer_init=True, **options)

    def forget_recordings(self) -> None:
        self._llm.apply_model(id)

    def measure(self, requests: int, steps: int, prompt: int = 128) -> dict[str, float]:
        import torch
        import vllm

        engine = self._llm.llm_engine
        sampling = vllm.SamplingParams(temperature=0, max_tokens=2 * steps + 8, ignore_eos=True, detokenize=False)
        self._llm.enqueue([list(range(prompt))] * requests, sampling, use_tqdm=False)
        for _ in range(4):  # These take the prompts, and record the step.
            engine.step()
        whole = statistics.median(self._step_seconds() for _ in range(steps))
        with torch.profiler.profile() as profile:
            profiled = sum(self._step_seconds() for _ in range(steps))
        names = {f"cpu_ops::{form}" for name in _KERNELS for form in (name, f"_{name}", f"_{name}_out")}
        in_kernels = sum(event.cpu_time_total for event in profile.events() if event.name in names) / 1e6
        while engine.has_unfinished_requests():
            engine.step()
        return {WHOLE: 1e3 * whole, OUTSIDE: 1e3 * (profiled - in_kernels) / steps}

    def _step_seconds(self) -> float:
        start = time.perf_counter()
        self._llm.llm_engine.step()
        return time.perf_counter() - start


def _run_contestant(model: str, requests: int, steps: int) -> None:
    measure = functools.partial(StepTimer(model).measure, requests, steps)
    measure()
    answer_turns(measure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--requests", type=int, default=1)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--contest", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contest:
        _run_contestant(arguments.model, arguments.requests, arguments.steps)
        return

    with tempfile.TemporaryDirectory() as folder:
        if not arguments.model:
            _save_weightless_model(folder)
        flags = ["--model", arguments.model or folder, "--requests", arguments.requests, "--steps", arguments.steps]
        command = shlex.join([sys.executable, "-m", "benchmarks.step", "--contest", *map(str, flags)])
        compare({f"Replay {value}": f"CPU_OPS_REPLAY={value} {command}" for value in ("on", "off")}, arguments.rounds)


if __name__ == "__main__":
    main()
