"""Skips the search for a kernel that each of vLLM's MoE methods makes in its constructor."""

from typing import Any

from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend

from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target

_TENSORS = "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_WNA16_PARAMETERS = "config, weight_key, quant_config, may_have_zp, may_have_bias, allow_tile_padding"
_NO_KERNEL = (None, None)  # A search returns a back end and a kernel class.


def _returns(result: Any, path: str, parameters: str) -> Target:
    return Target(f"vllm.model_executor.layers.{path}", parameters, lambda stock: lambda *args, **kwargs: result)


PATCH = Patch(
    reason="We use these methods only to load weights, but their constructors fail unless one of vLLM's own kernels "
    "takes the layer, and no other kernel can be registered.",
    way_out="MoE kernels can be registered, as linear kernels can.",
    targets=[
        _returns(_NO_KERNEL, "fused_moe.unquantized_fused_moe_method:select_unquantized_moe_backend", "moe_config"),
        _returns(_NO_KERNEL, f"{_TENSORS}_w8a8_int8:select_int8_moe_backend", "config, weight_key, activation_key"),
        # This method reads the back end's name. Under Marlin's it loads weights of any shape.
        _returns((WNA16MoEBackend.MARLIN, None), f"{_TENSORS}_wna16:select_wna16_moe_backend", _WNA16_PARAMETERS),
        _returns(True, f"{_TENSORS}_wna16:check_moe_marlin_supports_config", "config, group_size, allow_tile_padding"),
        *(
            _returns(
                _NO_KERNEL, f"{module}:select_fp8_moe_backend", "config, weight_key, activation_key, allow_vllm_cutlass"
            )
            for module in ("quantization.fp8", "quantization.online.fp8", f"{_TENSORS}_w8a8_fp8")
        ),
        *(
            _returns(_NO_KERNEL, f"{module}:select_nvfp4_moe_backend", "config, weight_key, activation_key")
            for module in ("quantization.modelopt", f"{_TENSORS}_w4a4_nvfp4")
        ),
        _returns(_NO_KERNEL, "quantization.mxfp4:select_mxfp4_moe_backend", "config, activation_key"),
        *(
            target
            for module in ("quantization.auto_gptq", "quantization.auto_awq")
            for target in (
                _returns(_NO_KERNEL, f"{module}:select_wna16_moe_backend", _WNA16_PARAMETERS),
                _returns(True, f"{module}:check_moe_marlin_supports_layer", "layer, group_size, allow_tile_padding"),
            )
        ),
    ],
)
