"""Keeps layers on our kernels, which are already batch-invariant, under VLLM_BATCH_INVARIANT=1."""

from collections.abc import Callable
from typing import Any

import cpu_ops
from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target
from cpu_ops._vllm_plugin.quantization.linear_kernels import Float8Kernel

_QUANTIZATION = "vllm.model_executor.layers.quantization"


def _use_a_kernel(stock: Callable[..., None]) -> Callable[..., None]:
    def init(method: Any, *args: Any, **kwargs: Any) -> None:
        stock(method, *args, **kwargs)
        method.use_batch_invariant = False

    return init


def _accept_ours(stock: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda kernel: isinstance(kernel, Float8Kernel) or stock(kernel)


PATCH = Patch(
    reason="Under that setting vLLM replaces torch's mean, softmax and bmm with Triton kernels on any platform. Its "
    "quantisation methods also bypass the chosen kernel, without asking it, and dequantise the weight at every step.",
    way_out="vLLM replaces those ops only on GPUs, and its methods ask the kernel's `supports_batch_invariance`.",
    targets=[
        Target("vllm.model_executor.determinism.batch_invariant:init_batch_invariance", "", lambda stock: lambda: None),
        Target(f"{_QUANTIZATION}.auto_gptq:AutoGPTQLinearMethod.__init__", "self, quant_config", _use_a_kernel),
        Target(
            f"{_QUANTIZATION}.compressed_tensors.schemes:CompressedTensorsWNA16.__init__",
            "self, strategy, num_bits, group_size, symmetric, layer_name",
            _use_a_kernel,
        ),
        *(
            Target(f"{_QUANTIZATION}.{module}:fp8_scaled_mm_is_batch_invariant", "kernel", _accept_ours)
            for module in ("fp8", "online.fp8")
        ),
        # DeepSeek-OCR's image encoder imports vLLM's Triton GEMM by name.
        Target(
            "vllm.model_executor.models.deepencoder:linear_batch_invariant",
            "input, weight, bias",
            lambda stock: cpu_ops.linear,
            only_in="0.35",
        ),
    ],
)
