"""Reads the layouts in which vLLM holds quantised checkpoints, as arguments for `pack_quantized`."""

from typing import Any

import torch
from torch import Tensor


def unpack_integers(packed: Any, bits: int) -> Tensor:
    """From unsigned fields of int32, lowest first, to signed int8 with the output axis first.

    compressed-tensors and GPTQ differ in their axes, which each parameter names. vLLM has already reordered AWQ's.
    """
    fields = packed.data.movedim(packed.packed_dim, -1).contiguous().view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 0xF, fields >> 4], -1).flatten(-2)
    signed = (fields - (1 << (bits - 1))).view(torch.int8)
    return signed.movedim(-1, packed.packed_dim).movedim(packed.output_dim, 0)


def mixed_precision(values: Any, scales: Any, zero_points: Any, config: Any) -> dict[str, Any]:
    depth, columns = config.partition_weight_shape
    bits = config.weight_type.size_bits
    return {
        "values": values.data if values.dtype == torch.int8 else unpack_integers(values, bits)[:, :depth],
        "scales": scales.data.movedim(scales.output_dim, 0),
        "zero_points": unpack_integers(zero_points, bits)[:columns] if config.zero_points else None,
        "bits": bits,
        "block": (1, depth if config.group_size == -1 else config.group_size),
    }


def scale_of_each_row(scales: Tensor, widths: list[int]) -> Tensor:
    """Layers that vLLM has merged may each have had one scale."""
    scales = scales.data.flatten()
    return (scales if len(scales) == sum(widths) else scales.repeat_interleave(torch.tensor(widths)))[:, None]
