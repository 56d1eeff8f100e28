"""Packs MXFP4 and NVFP4 checkpoints, which have the numbers of GGUF's two types of those names in another order."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cpu_ops._ops.pack import pack_blocks
from cpu_ops._runtime import settings
from cpu_ops._vllm_plugin.refusal import Refusal
from cpu_ops._weights.packed_weight import PackedWeight


def _split_halves(codes: Tensor, group: int) -> Tensor:
    """A checkpoint's byte holds two neighbours, low nibble first. GGUF's holds one code from each half of a group."""
    first, second = codes.unflatten(1, (-1, 2, group // 4)).unbind(2)
    return torch.stack([first & 0xF | second << 4, first >> 4 | second & 0xF0], -1).flatten(2)


def _pack(blocks: Tensor, type_name: str, codes: Tensor, row_scales: Tensor | None = None) -> PackedWeight:
    return pack_blocks(
        blocks.flatten(1),
        type_name,
        in_features=2 * codes.shape[1],
        row_scales=row_scales,
        int8_activations=settings.int4_takes_int8(),
    )


def pack_mxfp4(codes: Tensor, scales: Tensor) -> PackedWeight:
    """Takes uint8 [N, K / 2], and the E8M0 scales [N, K / 32]."""
    return _pack(torch.cat([scales.view(torch.uint8)[..., None], _split_halves(codes, 32)], 2), "MXFP4", codes)


def pack_nvfp4(codes: Tensor, scales: Tensor, row_scales: Tensor) -> PackedWeight:
    """Takes uint8 [N, K / 2], the E4M3 scales [N, K / 16], and a factor for each row [N, 1]."""
    scales = scales.view(torch.uint8)
    if scales.numel() and scales.max() >= 0x7F:  # GGUF's type would read those as zero, or drop their sign.
        raise Refusal("cpu-ops found an NVFP4 scale that is NaN or negative, so the checkpoint is damaged")
    padding = -scales.shape[1] % 4  # A block has four groups.
    groups = F.pad(_split_halves(codes, 16), (0, 0, 0, padding))
    blocks = torch.cat([F.pad(scales, (0, padding)).unflatten(1, (-1, 4)), groups.view(len(codes), -1, 32)], 2)
    return _pack(blocks, "NVFP4", codes, row_scales.flatten().float())
