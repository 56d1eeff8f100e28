"""Times the decode steps of vLLM's engine, in this process."""

import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from cpu_ops._cli.timing.server import LOOPBACK_ONLY, NO_SPECULATION

_KERNELS = {f"cpu_ops::{x}" for op in ("linear", "moe", "paged_attention") for x in (op, f"_{op}", f"_{op}_out")}
WHOLE, KERNELS, OUTSIDE = "Step, ms", "In the kernels, ms", "Outside the kernels, ms"


def prefill(llm: Any, requests: int, prompt: int, steps: int, adapters: Any = None) -> Callable[[], float]:
    """Takes requests through their prompts. Returns a function that decodes them, and gives the seconds of a step."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    engine, lengths = llm.llm_engine, Counter[str]()
    options: Any = {"temperature": 0, "ignore_eos": True, "detokenize": False, "output_kind": RequestOutputKind.DELTA}
    for i in range(requests):
        sampling, adapter = SamplingParams(max_tokens=1 + steps, **options), adapters[i] if adapters else None
        engine.add_request(str(i), {"prompt_token_ids": list(range(prompt))}, sampling, lora_request=adapter)
    while len(lengths) < requests:
        lengths.update({output.request_id: len(output.outputs[0].token_ids) for output in engine.step()})

    def decode() -> float:
        start = time.perf_counter()
        while engine.has_unfinished_requests():  # One call may take a burst of steps.
            engine.step()
        return (time.perf_counter() - start) / steps

    return decode


class StepTimer:
    def __init__(self, model: str) -> None:
        os.environ.update(LOOPBACK_ONLY | NO_SPECULATION, VLLM_ENABLE_V1_MULTIPROCESSING="0")
        import vllm

        options: Any = {"enable_prefix_caching": False, "kv_cache_memory_bytes": 1 << 29, "max_model_len": 1024}
        self._llm = vllm.LLM(model, skip_tokenizer_init=True, max_num_batched_tokens=4096, **options)

    def forget_recordings(self) -> None:
        self._llm.apply_model(id)

    def measure(self, requests: int, steps: int, prompt: int) -> dict[str, float]:
        """The kernels are the linear, MoE and attention ops. The time outside them includes the profiler's own cost."""
        import torch

        prefill(self._llm, requests, 1, 2)()  # This records the step.
        whole = prefill(self._llm, requests, prompt, steps)()
        decode = prefill(self._llm, requests, prompt, steps)
        with torch.profiler.profile() as profile:
            profiled = decode()
        kernels = sum(event.cpu_time_total for event in profile.events() if event.name in _KERNELS) / 1e6 / steps
        return {WHOLE: 1e3 * whole, KERNELS: 1e3 * kernels, OUTSIDE: 1e3 * (profiled - kernels)}
