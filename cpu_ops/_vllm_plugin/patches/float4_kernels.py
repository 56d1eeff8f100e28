"""Gives MXFP4 and NVFP4 linear layers our kernel, and keeps the global scale of each part of a merged layer."""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target
from cpu_ops._vllm_plugin.quantization.linear_kernels import Float4Kernel

_METHODS = "vllm.model_executor.layers.quantization"
_SCHEMES = f"{_METHODS}.compressed_tensors.schemes.compressed_tensors"


def _our_kernel(stock: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: Float4Kernel()


def _straight_to_kernel(stock: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def process_weights_after_loading(method: Any, layer: Any) -> None:
        if isinstance(method.kernel, Float4Kernel):
            method.kernel.process_weights_after_loading(layer)
        else:
            stock(method, layer)

    return process_weights_after_loading


PATCH = Patch(
    reason="For NVFP4 weights with float activations, vLLM insists on Marlin and ignores registered kernels. It also "
    "replaces the global scales of q, k and v by the largest of them, which changes the weights.",
    way_out="Registered kernels are considered for every NVFP4 layer, and may take a scale for each part.",
    targets=[
        Target(f"{_SCHEMES}_w4a4_mxfp4:init_mxfp4_linear_kernel", "activation_quant_key", _our_kernel),
        *(
            target
            for module, method in (
                (f"{_SCHEMES}_w4a4_nvfp4", "CompressedTensorsW4A4Fp4"),
                (f"{_METHODS}.modelopt", "ModelOptLinearMethod"),
            )
            for target in (
                Target(f"{module}:init_nvfp4_linear_kernel", "use_a16, act_dtype", _our_kernel, only_in="0.35"),
                Target(f"{module}:{method}.process_weights_after_loading", "self, layer", _straight_to_kernel),
            )
        ),
    ],
)
