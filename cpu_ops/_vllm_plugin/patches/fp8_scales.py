"""Keeps the checkpoint's FP8 values and scales when vLLM merges layers, such as q, k and v.

Before any kernel sees a merged layer, vLLM requantises its parts to the largest of their scales. That loses accuracy
and needs an op of vLLM's own build, and our kernel takes a scale for each row anyway.
Way out: a linear kernel can declare that it takes a scale for each part.
"""

from torch import Tensor

from cpu_ops._vllm_plugin.patches.mechanism import Patch, with_value


def _transpose_only(
    weight: Tensor, weight_scale: Tensor, logical_widths: list[int], input_scale: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    return weight.t(), weight_scale, input_scale


_METHODS = "vllm.model_executor.layers.quantization"
_MODULES = ("fp8", "compressed_tensors.schemes.compressed_tensors_w8a8_fp8")

PATCH = Patch(
    {
        **{f"{_METHODS}.{x}:process_fp8_weight_tensor_strategy": with_value(_transpose_only) for x in _MODULES},
        f"{_METHODS}.modelopt:requantize_with_max_scale": with_value(lambda weight, scales, widths: (scales, weight)),
    }
)
