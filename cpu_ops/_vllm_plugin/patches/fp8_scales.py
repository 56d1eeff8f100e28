"""Keeps the checkpoint's FP8 values and scales when vLLM merges layers, such as q, k and v."""

from torch import Tensor

from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target


def _transpose_only(
    weight: Tensor, weight_scale: Tensor, logical_widths: list[int], input_scale: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    return weight.t(), weight_scale, input_scale


PATCH = Patch(
    reason="Before any kernel sees a merged layer, vLLM requantises its parts to the largest of their scales. That "
    "loses accuracy and needs an op of vLLM's own build, and our kernel takes a scale for each row anyway.",
    way_out="A linear kernel can declare that it takes a scale for each part.",
    targets=[
        Target(
            f"vllm.model_executor.layers.quantization.{module}:process_fp8_weight_tensor_strategy",
            "weight, weight_scale, logical_widths, input_scale",
            lambda stock: _transpose_only,
        )
        for module in ("fp8", "compressed_tensors.schemes.compressed_tensors_w8a8_fp8")
    ],
)
