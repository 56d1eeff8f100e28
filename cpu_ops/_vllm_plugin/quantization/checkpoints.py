"""Reads the layouts in which vLLM holds quantised checkpoints, as arguments for `pack_quantized`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cpu_ops._runtime import settings


def _signed(packed: Tensor, axis: int, bits: int) -> Tensor:
    """Unpacks the unsigned fields of int32 words along `axis`, lowest bits first, and centres them as int8."""
    fields = packed.movedim(axis, -1).contiguous().view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 0xF, fields >> 4], -1).flatten(-2)
    return (fields - (1 << (bits - 1))).view(torch.int8).movedim(-1, axis)


def unpack_integers(packed: Any, bits: int) -> Tensor:
    """Unpacks a parameter to int8, as [N, K].

    compressed-tensors and GPTQ use different axes, which each parameter names. vLLM has already reordered AWQ's fields.
    """
    return _signed(packed.data, packed.packed_dim, bits).movedim(packed.output_dim, 0)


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


# The positional and the keyword arguments of `pack_experts`.
_Experts = tuple[list[Any], dict[str, Any]]


def _grouped_experts(values: Tensor, scales: Tensor, zero_points: Tensor | None, bits: int) -> _Experts:
    activations = "int8" if bits == 4 and settings.int4_takes_int8() else "float"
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
        """AWQ stores the eight columns of a word in the order 0, 2, 4, 6, 1, 3, 5, 7."""
        return _signed(tensors[name], 2, 4).unflatten(2, (-1, 2, 4)).mT.flatten(2).mT

    zero_points = read("qzeros") if method.quant_config.zero_point else None
    return _grouped_experts(read("qweight"), tensors["scales"].mT, zero_points, 4)


# A reader for each of vLLM's MoE methods, by its name. A reader takes the tensors of one projection, each with the
# experts as its first axis, and named without the prefix "w13_" or "w2_".
EXPERT_READERS: dict[str, Callable[[Any, dict[str, Tensor]], _Experts]] = {
    "UnquantizedFusedMoEMethod": lambda method, tensors: ([tensors["weight"]], {}),
    "CompressedTensorsW8A8Int8MoEMethod": _w8a8_experts,
    "CompressedTensorsWNA16MoEMethod": _wna16_experts,
    "AutoGPTQMoEMethod": _gptq_experts,
    "AutoAWQMoEMethod": _awq_experts,
}
