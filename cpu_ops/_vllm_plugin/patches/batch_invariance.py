"""Keeps layers on our kernels, which are already batch-invariant, under VLLM_BATCH_INVARIANT=1.

Under that setting vLLM replaces torch's mean, softmax and bmm with Triton kernels on any platform. Its quantisation
methods also bypass the chosen kernel, without asking it, and dequantise the weight at every step.
Way out: vLLM replaces those ops only on GPUs, and its methods ask the kernel's `supports_batch_invariance`.
"""

from collections.abc import Callable
from typing import Any

import cpu_ops
from cpu_ops._vllm_plugin.patches.mechanism import Patch, returning, with_value

_METHODS = "vllm.model_executor.layers.quantization"


def _use_a_kernel(stock: Callable[..., None]) -> Callable[..., None]:
    def init(method: Any, *args: Any, **kwargs: Any) -> None:
        stock(method, *args, **kwargs)
        method.use_batch_invariant = False

    return init


PATCH = Patch(
    {
        "vllm.model_executor.determinism.batch_invariant:init_batch_invariance": returning(None),
        f"{_METHODS}.auto_gptq:AutoGPTQLinearMethod.__init__": _use_a_kernel,
        f"{_METHODS}.compressed_tensors.schemes:CompressedTensorsWNA16.__init__": _use_a_kernel,
        f"{_METHODS}.fp8:fp8_scaled_mm_is_batch_invariant": returning(True),
        f"{_METHODS}.online.fp8:fp8_scaled_mm_is_batch_invariant": returning(True),
        # DeepSeek-OCR's image encoder imports vLLM's Triton GEMM by name.
        "vllm.model_executor.models.deepencoder:linear_batch_invariant": with_value(cpu_ops.linear),
    }
)
