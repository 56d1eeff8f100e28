"""Reads the layouts in which vLLM holds quantised checkpoints, as arguments for packing."""

from typing import Any

import torch
from torch import Tensor


def signed(packed: Tensor, axis: int, bits: int) -> Tensor:
    """Unpacks the unsigned fields of int32 words along `axis`, lowest bits first, and centres them as int8."""
    fields = packed.movedim(axis, -1).contiguous().view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 0xF, fields >> 4], -1).flatten(-2)
    return (fields - (1 << (bits - 1))).view(torch.int8).movedim(-1, axis)


def unpack_integers(packed: Any, bits: int) -> Tensor:
    """Unpacks a parameter to int8, as [N, K].

    compressed-tensors and GPTQ use different axes, which each parameter names. vLLM has already reordered AWQ's fields.
    """
    return signed(packed.data, packed.packed_dim, bits).movedim(packed.output_dim, 0)


def mixed_precision(values: Any, scales: Any, zero_points: Any, config: Any) -> dict[str, Any]:
    k, n = config.partition_weight_shape
    bits = config.weight_type.size_bits
    return {
        "values": values.data if values.dtype == torch.int8 else unpack_integers(values, bits)[:, :k],
        "scales": scales.data.movedim(scales.output_dim, 0),
        "zero_points": unpack_integers(zero_points, bits)[:n] if config.zero_points else None,
        "bits": bits,
        "block": (1, k if config.group_size == -1 else config.group_size),
    }


def scale_of_each_row(scales: Tensor, widths: list[int]) -> Tensor:
    """Returns [N, 1] scales. A layer that vLLM has merged from several may have one scale for each of them."""
    scales = scales.data.flatten()
    if len(scales) == len(widths):
        scales = scales.repeat_interleave(torch.tensor(widths))
    return scales.expand(sum(widths)).contiguous()[:, None]


def nvfp4_tensors(tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The codes and the global scales. compressed-tensors stores the scales' reciprocals, and ModelOpt the scales."""
    if "weight_packed" in tensors:
        return tensors["weight_packed"], 1 / tensors["weight_global_scale"]
    return tensors["weight"], tensors["weight_scale_2"]
