"""Torch code in place of the CUDA and Triton kernels that vLLM's quantisation methods call."""

import torch
import torch.nn.functional as F
from torch import Tensor


def static_scaled_fp8_quant(out: Tensor, x: Tensor, scale: Tensor, group_shape: list[int] | None = None) -> None:
    """Writes `x / scale` to the FP8 tensor `out`. vLLM calls this to quantise a plain weight as it loads."""
    if scale.numel() != 1:
        raise ValueError(f"cpu-ops quantises to FP8 with one scale for the tensor, but got {list(scale.shape)} scales")
    limit = torch.finfo(out.dtype).max
    divisor = scale.item() or 1.0  # A weight of zeros has a scale of 0.
    out.copy_(x.to(torch.float32, copy=True).div_(divisor).clamp_(-limit, limit))


def quantize_to_fp8(weight: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Returns the values, and the scales [N, ceil(K / width)] of blocks that are `height` by `width`."""
    weight, limit = weight.float(), torch.finfo(torch.float8_e4m3fn).max
    largest = F.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    scales = (largest / limit).where(largest > 0, 1).repeat_interleave(height, 0)[: len(weight)]
    values = weight / scales.repeat_interleave(width, 1)[:, : weight.shape[1]]
    return values.clamp_(-limit, limit).to(torch.float8_e4m3fn), scales


def dequantize_rows(ids: Tensor, packed: Tensor, scales: Tensor, width: int, bits: int) -> Tensor:
    """Looks up rows of a compressed-tensors embedding, whose int32 words hold unsigned fields, lowest bits first."""
    shifts = torch.arange(32 // bits, dtype=torch.int32) * bits
    fields = (packed[ids, :, None] >> shifts) & ((1 << bits) - 1)
    groups = (fields - (1 << (bits - 1))).view(-1, scales.shape[1], width // scales.shape[1])
    return (groups * scales[ids, :, None].float()).flatten(1).to(scales.dtype)
