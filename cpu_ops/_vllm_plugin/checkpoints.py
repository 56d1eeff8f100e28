"""Reads the layouts in which vLLM holds quantised checkpoints, as arguments for `pack_quantized`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cpu_ops._runtime import settings as _settings


def _signed(packed: Tensor, axis: int, bits: int) -> Tensor:
    """From unsigned fields of int32 along `axis`, lowest first, to signed int8."""
    fields = packed.movedim(axis, -1).contiguous().view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 0xF, fields >> 4], -1).flatten(-2)
    return (fields - (1 << (bits - 1))).view(torch.int8).movedim(-1, axis)


def unpack_integers(packed: Any, bits: int) -> Tensor:
    """Puts the output axis first.

    compressed-tensors and GPTQ differ in their axes, which each parameter names. vLLM has already reordered AWQ's.
    """
    return _signed(packed.data, packed.packed_dim, bits).movedim(packed.output_dim, 0)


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


# The positional arguments of `pack_experts`, and those that name a scheme.
_Experts = tuple[list[Any], dict[str, Any]]


def _grouped_experts(values: Tensor, scales: Tensor, zero_points: Tensor | None, bits: int) -> _Experts:
    activations = "int8" if bits == 4 and _settings.int4_takes_int8() else "float"
    block = (1, values.shape[2] // scales.shape[2])
    return [values, scales, zero_points], {"bits": bits, "block": block, "activations": activations}


def _w8a8_experts(method: Any, tensors: dict[str, Tensor]) -> _Experts:
    activations = "int8" if method.input_quant.symmetric else "int8_asymmetric"
    return [tensors["weight"], tensors["weight_scale"]], {"bits": 8, "activations": activations}


def _wna16_experts(method: Any, tensors: dict[str, Tensor]) -> _Experts:
    bits = method.num_bits
    if bits not in (4, 8):
        raise ValueError(f"cpu-ops takes integers of 4 or 8 bits, but these experts have {bits}")
    zero_points = None if method.symmetric else _signed(tensors["weight_zero_point"], 1, bits)
    return _grouped_experts(_signed(tensors["weight_packed"], 2, bits), tensors["weight_scale"], zero_points, bits)


def _gptq_experts(method: Any, tensors: dict[str, Tensor]) -> _Experts:
    bits = method.quant_config.quant_type.size_bits
    return _grouped_experts(_signed(tensors["qweight"], 1, bits).mT, tensors["scales"].mT, None, bits)


def _awq_experts(method: Any, tensors: dict[str, Tensor]) -> _Experts:
    def read(name: str) -> Tensor:
        """Of the eight columns in a word, the even ones come first."""
        return _signed(tensors[name], 2, 4).unflatten(2, (-1, 2, 4)).mT.flatten(2).mT

    zero_points = read("qzeros") if method.quant_config.zero_point else None
    return _grouped_experts(read("qweight"), tensors["scales"].mT, zero_points, 4)


# By the name of vLLM's method. Each takes one layer's tensors, [experts, ...], named without "w13_" or "w2_".
EXPERT_READERS: dict[str, Callable[[Any, dict[str, Tensor]], _Experts]] = {
    "UnquantizedFusedMoEMethod": lambda method, tensors: ([tensors["weight"]], {}),
    "CompressedTensorsW8A8Int8MoEMethod": _w8a8_experts,
    "CompressedTensorsWNA16MoEMethod": _wna16_experts,
    "AutoGPTQMoEMethod": _gptq_experts,
    "AutoAWQMoEMethod": _awq_experts,
}
