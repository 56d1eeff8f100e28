"""Reads the layouts in which vLLM's MoE methods hold their experts, as arguments for packing."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cpu_ops._runtime import settings
from cpu_ops._vllm_plugin.checkpoints import float4
from cpu_ops._vllm_plugin.checkpoints.layouts import nvfp4_tensors, signed
from cpu_ops._vllm_plugin.refusal import not_served

# The positional and the keyword arguments of `pack_experts`.
_Experts = tuple[list[Any], dict[str, Any]]


def _grouped_experts(values: Tensor, scales: Tensor, zero_points: Tensor | None, bits: int) -> _Experts:
    activations = "int8" if bits == 4 and settings.int4_takes_int8() else "float"
    block = (1, values.shape[2] // scales.shape[2])
    return [values, scales, zero_points], {"bits": bits, "block": block, "activations": activations}


def _w8a8_experts(method: Any, projection: str, tensors: dict[str, Tensor]) -> _Experts:
    activations = "int8" if method.input_quant.symmetric else "int8_asymmetric"
    return [tensors["weight"], tensors["weight_scale"]], {"bits": 8, "activations": activations}


def _wna16_experts(method: Any, projection: str, tensors: dict[str, Tensor]) -> _Experts:
    bits = method.num_bits
    if bits not in (4, 8):
        raise not_served(f"experts with integers of {bits} bits")
    zero_points = None if method.symmetric else signed(tensors["weight_zero_point"], 1, bits)
    return _grouped_experts(signed(tensors["weight_packed"], 2, bits), tensors["weight_scale"], zero_points, bits)


def _gptq_experts(method: Any, projection: str, tensors: dict[str, Tensor]) -> _Experts:
    bits = method.quant_config.quant_type.size_bits
    return _grouped_experts(signed(tensors["qweight"], 1, bits).mT, tensors["scales"].mT, None, bits)


def _awq_experts(method: Any, projection: str, tensors: dict[str, Tensor]) -> _Experts:
    def read(name: str) -> Tensor:
        """AWQ stores the eight columns of a word in the order 0, 2, 4, 6, 1, 3, 5, 7."""
        return signed(tensors[name], 2, 4).unflatten(2, (-1, 2, 4)).mT.flatten(2).mT

    zero_points = read("qzeros") if method.quant_config.zero_point else None
    return _grouped_experts(read("qweight"), tensors["scales"].mT, zero_points, 4)


def _by_row(scales: Tensor, rows: int) -> Tensor:
    """Returns [experts, N, groups]. An expert may have one scale, one for each of gate and up, or one for each row."""
    scales = scales.reshape(len(scales), -1, scales.shape[2] if scales.dim() == 3 else 1)
    return scales.repeat_interleave(rows // scales.shape[1], 1)


def _fp8_experts(method: Any, projection: str, tensors: dict[str, Tensor]) -> _Experts:
    values, scales = tensors["weight"], tensors.get("weight_scale_inv", tensors.get("weight_scale"))
    assert scales is not None
    rows = values.shape[1]
    # With tensor parallelism, vLLM may have cut the checkpoint's blocks smaller.
    if not (block := getattr(method, "scale_block_size", getattr(method, "weight_block_size", None))):
        return [values, _by_row(scales, rows)], {"bits": 8}
    parts = 2 if projection == "w13" and method.moe.is_act_and_mul else 1  # Gate and up each start a new block.
    scales = scales.unflatten(1, (parts, -1)).repeat_interleave(block[0], 2)[:, :, : rows // parts].flatten(1, 2)
    return [values, scales.float()], {"bits": 8, "block": (1, block[1])}


def _quantize_to_fp8(weight: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Returns the values, and the scales [N, ceil(K / width)] of blocks that are `height` by `width`."""
    weight, limit = weight.float(), torch.finfo(torch.float8_e4m3fn).max
    largest = F.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    scales = (largest / limit).where(largest > 0, 1).repeat_interleave(height, 0)[: len(weight)]
    values = weight / scales.repeat_interleave(width, 1)[:, : weight.shape[1]]
    return values.clamp_(-limit, limit).to(torch.float8_e4m3fn), scales


def _fp8_at_load(block: tuple[int | None, int | None]) -> Callable[[Any, str, dict[str, Tensor]], _Experts]:
    """`block` is what shares a scale, where None is all of an expert's axis."""

    def read(method: Any, projection: str, tensors: dict[str, Tensor]) -> _Experts:
        weights = tensors["weight"]
        height, width = (size or whole for size, whole in zip(block, weights.shape[1:], strict=True))
        values, scales = zip(*(_quantize_to_fp8(weight, height, width) for weight in weights), strict=True)
        return [torch.stack(values), torch.stack(scales)], {"bits": 8, "block": (1, width)}

    return read


def _mxfp4_experts(method: Any, projection: str, tensors: dict[str, Tensor]) -> _Experts:
    return [tensors.get("weight_packed", tensors.get("weight")), tensors["weight_scale"]], {"packer": float4.pack_mxfp4}


def _nvfp4_experts(method: Any, projection: str, tensors: dict[str, Tensor]) -> _Experts:
    codes, global_scales = nvfp4_tensors(tensors)
    return [codes, tensors["weight_scale"], _by_row(global_scales, codes.shape[1])], {"packer": float4.pack_nvfp4}


# A reader for each MoE method, by its name. A reader takes the method, "w13" for gate and up or "w2" for down, and that
# projection's tensors, each with the experts as its first axis, and named without that prefix.
READERS: dict[str, Callable[[Any, str, dict[str, Tensor]], _Experts]] = {
    "UnquantizedFusedMoEMethod": lambda method, projection, tensors: ([tensors["weight"]], {}),
    "ExpertsAtLoad": lambda method, projection, tensors: ([tensors["weight"]], {"packer": method.packer(projection)}),
    "CompressedTensorsW8A8Int8MoEMethod": _w8a8_experts,
    "CompressedTensorsWNA16MoEMethod": _wna16_experts,
    "AutoGPTQMoEMethod": _gptq_experts,
    "AutoAWQMoEMethod": _awq_experts,
    "Fp8MoEMethod": _fp8_experts,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8_experts,
    "ModelOptFp8MoEMethod": _fp8_experts,
    "Fp8PerTensorOnlineMoEMethod": _fp8_at_load((None, None)),
    "Fp8PtpcOnlineMoEMethod": _fp8_at_load((1, None)),
    "Fp8PerBlockOnlineMoEMethod": _fp8_at_load((128, 128)),
    "GptOssMxfp4MoEMethod": _mxfp4_experts,
    "PackedMxfp4MoEMethod": _mxfp4_experts,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _mxfp4_experts,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _nvfp4_experts,
    "ModelOptNvFp4FusedMoE": _nvfp4_experts,
}
