"""Looks up the rows of a quantised embedding with torch code, which Inductor fuses into one loop.

compressed-tensors' embedding method always calls a Triton kernel, and has no list of kernels to join.
Way out: the method falls back to torch code where there is no Triton.
"""

import torch
from torch import Tensor

from cpu_ops._vllm_plugin.patches.mechanism import Patch, with_value


def _dequantize_rows(ids: Tensor, packed: Tensor, scales: Tensor, width: int, bits: int) -> Tensor:
    """The int32 words of `packed` hold unsigned fields, lowest bits first."""
    shifts = torch.arange(32 // bits, dtype=torch.int32) * bits
    fields = (packed[ids, :, None] >> shifts) & ((1 << bits) - 1)
    groups = (fields - (1 << (bits - 1))).view(-1, scales.shape[1], width // scales.shape[1])
    return (groups * scales[ids, :, None].float()).flatten(1).to(scales.dtype)


_MODULE = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_embedding"

PATCH = Patch({f"{_MODULE}:_dequant_gather_triton": with_value(_dequantize_rows)})
