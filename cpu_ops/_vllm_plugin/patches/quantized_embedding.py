"""Looks up the rows of a quantised embedding with torch code, which Inductor fuses into one loop."""

from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target
from cpu_ops._vllm_plugin.quantization import ops

_MODULE = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_embedding"

PATCH = Patch(
    reason="compressed-tensors' embedding method always calls a Triton kernel, and has no list of kernels to join.",
    way_out="The method falls back to torch code where there is no Triton.",
    targets=[
        Target(
            f"{_MODULE}:_dequant_gather_triton",
            "ids, weight_packed, weight_scale, hidden, num_bits",
            lambda stock: ops.dequantize_rows,
        )
    ],
)
