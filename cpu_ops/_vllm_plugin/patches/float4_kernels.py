"""Gives MXFP4 and NVFP4 linear layers our kernel, and keeps each part's global scale. Apply it with that class.

For NVFP4 weights with float activations, vLLM insists on Marlin and ignores registered kernels. It also replaces the
global scales of q, k and v by the largest of them, which changes the weights.
Way out: registered kernels are considered for every NVFP4 layer, and may take a scale for each part.
"""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch

_MODELOPT = "vllm.model_executor.layers.quantization.modelopt"
_TENSORS = "vllm.model_executor.layers.quantization.compressed_tensors.schemes.compressed_tensors_w4a4"


def _our_kernel(stock: Callable[..., Any], kernel: type) -> Callable[..., Any]:
    return lambda *args, **kwargs: kernel()


def _straight_to_kernel(stock: Callable[[Any, Any], None], kernel: type[Any]) -> Callable[[Any, Any], None]:
    def process_weights_after_loading(method: Any, layer: Any) -> None:
        if isinstance(method.kernel, kernel):
            method.kernel.process_weights_after_loading(layer)
        else:
            stock(method, layer)

    return process_weights_after_loading


PATCH = Patch(
    {
        f"{_TENSORS}_mxfp4:init_mxfp4_linear_kernel": _our_kernel,
        f"{_TENSORS}_nvfp4:init_nvfp4_linear_kernel": _our_kernel,
        f"{_TENSORS}_nvfp4:CompressedTensorsW4A4Fp4.process_weights_after_loading": _straight_to_kernel,
        f"{_MODELOPT}:init_nvfp4_linear_kernel": _our_kernel,
        f"{_MODELOPT}:ModelOptLinearMethod.process_weights_after_loading": _straight_to_kernel,
    }
)
