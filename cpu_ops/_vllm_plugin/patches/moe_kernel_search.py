"""Skips the search for a kernel that each of vLLM's MoE methods makes in its constructor.

We use these methods only to load weights, but their constructors fail unless one of vLLM's own kernels takes the layer.
Way out: MoE kernels can be registered, as linear kernels can.
"""

from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch, returning

_METHODS = "vllm.model_executor.layers.quantization"
_TENSORS = f"{_METHODS}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_NO_KERNEL = returning((None, None))  # A search returns a back end and a kernel class.


def _as_for_marlin(stock: Any) -> Any:
    """This method reads the back end's name. Under Marlin's it loads weights of any shape."""
    from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend

    return lambda *args, **kwargs: (WNA16MoEBackend.MARLIN, None)


PATCH = Patch(
    {
        "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method:select_unquantized_moe_backend": _NO_KERNEL,
        f"{_TENSORS}_w4a4_nvfp4:select_nvfp4_moe_backend": _NO_KERNEL,
        f"{_TENSORS}_w8a8_fp8:select_fp8_moe_backend": _NO_KERNEL,
        f"{_TENSORS}_w8a8_int8:select_int8_moe_backend": _NO_KERNEL,
        f"{_TENSORS}_wna16:select_wna16_moe_backend": _as_for_marlin,
        f"{_TENSORS}_wna16:check_moe_marlin_supports_config": returning(True),
        f"{_METHODS}.auto_awq:select_wna16_moe_backend": _NO_KERNEL,
        f"{_METHODS}.auto_awq:check_moe_marlin_supports_layer": returning(True),
        f"{_METHODS}.auto_gptq:select_wna16_moe_backend": _NO_KERNEL,
        f"{_METHODS}.auto_gptq:check_moe_marlin_supports_layer": returning(True),
        f"{_METHODS}.fp8:select_fp8_moe_backend": _NO_KERNEL,
        f"{_METHODS}.online.fp8:select_fp8_moe_backend": _NO_KERNEL,
        f"{_METHODS}.modelopt:select_fp8_moe_backend": _NO_KERNEL,
        f"{_METHODS}.modelopt:select_nvfp4_moe_backend": _NO_KERNEL,
        f"{_METHODS}.mxfp4:select_mxfp4_moe_backend": _NO_KERNEL,
    }
)
