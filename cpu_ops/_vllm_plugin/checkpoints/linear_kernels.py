"""Our kernels for quantised linear layers, which vLLM's quantisation methods choose from."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.kernels.linear.int8.base import Int8LinearKernel
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_embedding import (
    CompressedTensorsEmbeddingWNA16Int,
)
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.scalar_type import scalar_types

import cpu_ops
from cpu_ops._runtime import settings
from cpu_ops._vllm_plugin.checkpoints import float4, layouts, zentorch
from cpu_ops._vllm_plugin.layers import linear
from cpu_ops._vllm_plugin.layers.base import free, ours
from cpu_ops._vllm_plugin.refusal import not_served

# The compressed-tensors schemes that MixedPrecisionKernel computes correctly. Others reach it too, and are refused.
_MIXED_SCHEMES = ("CompressedTensorsWNA16", "CompressedTensorsWNA8Int", "CompressedTensorsW4A8Int")

_INTEGER_TYPES = [getattr(scalar_types, name) for name in ("uint4", "uint4b8", "int4", "uint8", "uint8b128")]

# The methods that need none of the kernels in this file.
_NEED_NO_KERNEL = (
    UnquantizedLinearMethod,
    UnquantizedEmbeddingMethod,
    CompressedTensorsEmbeddingWNA16Int,  # patches/quantized_embedding.py serves it.
    BaseKVCacheMethod,  # It only holds the cache's scales.
    FusedMoEMethodBase,  # experts.py has already taken or refused it.
)


class _Kernel:
    """What we override in vLLM's base classes."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def apply_weights(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        return layer.cpu_ops.forward(layer, x, bias)


def _store(layer: Any, weight: cpu_ops.PackedWeight, names: Iterable[str | None], offered: Any = None) -> None:
    """Attaches the weight and frees the parameters in `names`, unless the `offered` zentorch kernel works."""
    if offered is None or not zentorch.takes_over(offered, layer, weight):
        linear.attach([layer], weight)
        free(*(x for name in names if (x := getattr(layer, name or "", None)) is not None))


class Int8Kernel(_Kernel, Int8LinearKernel):
    def process_weights_after_loading(self, layer: Any) -> None:
        values, scales, input_scale, input_zero_point, _ = self._get_layer_params(layer)
        weight = cpu_ops.pack_quantized(
            values.data,
            layouts.scale_of_each_row(scales, layer.logical_widths),
            bits=8,
            activations="int8" if self.config.input_symmetric else "int8_asymmetric",
            input_scale=input_scale,
            input_zero_point=input_zero_point,
        )
        _store(layer, weight, self.layer_param_names[:2], zentorch.int8_kernel(self))


class MixedPrecisionKernel(_Kernel, MPLinearKernel):
    """GPTQ, AWQ, and compressed-tensors' integer weights."""

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        """There is no other kernel to try, so this raises in place of saying no."""
        if config.weight_type not in _INTEGER_TYPES:
            raise not_served(f"weights of the type {config.weight_type} (it takes integers of 4 or 8 bits)")
        if config.group_size not in (-1, config.partition_weight_shape[0]) and config.group_size % 32 != 0:
            raise not_served(f"groups of {config.group_size} weights (it takes multiples of 32)")
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        activations = self._activations(getattr(layer, "scheme", None))
        values, scales, zero_points = self._get_weight_params(layer)
        arguments = layouts.mixed_precision(values, scales, zero_points, self.config)
        weight = cpu_ops.pack_quantized(**arguments, activations=activations)
        names = [self.w_q_name, self.w_s_name, self.w_zp_name]
        _store(layer, weight, names, zentorch.int4_kernel(self, layer, activations))

    def _activations(self, scheme: Any) -> str:
        if scheme is not None and type(scheme).__name__ not in _MIXED_SCHEMES:
            raise not_served(f"the scheme {type(scheme).__name__}")
        if hasattr(scheme, "input_symmetric"):
            return "int8" if scheme.input_symmetric else "int8_asymmetric"
        # We quantise activations by row. If the checkpoint asks for groups, that would be too coarse: they stay float.
        asked = getattr(getattr(scheme, "input_quant", None), "strategy", None) == "token"
        return "int8" if asked or (self.config.weight_type.size_bits == 4 and settings.int4_takes_int8()) else "float"


class Float8Kernel(_Kernel, LinearKernel[Any]):
    """Leaves activations unquantised: no CPU that we support multiplies FP8, so rounding would only lose accuracy."""

    def __init__(self, config: Any, layer_param_names: Any = ()) -> None:
        super().__init__(config)

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        values = layer.weight.data
        scales = (layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale).data
        if block := getattr(layer, "weight_block_size", None):
            weight = cpu_ops.pack_quantized(values, scales.float(), bits=8, block=tuple(block))
        else:  # vLLM has transposed these.
            weight = cpu_ops.pack_quantized(values.T, layouts.scale_of_each_row(scales, layer.logical_widths), bits=8)
        _store(layer, weight, ["weight", "weight_scale", "weight_scale_inv"])


class Float4Kernel(_Kernel):
    """MXFP4 and NVFP4. Like `Float8Kernel`, it does not round activations to the checkpoint's type."""

    def input_quant_key(self) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        tensors = {name: x.data for name, x in layer.named_parameters(recurse=False, remove_duplicate=False)}
        scales = tensors["weight_scale"]
        if scales.dtype == torch.uint8:
            weight = float4.pack_mxfp4(tensors["weight"], scales)
        else:
            codes, global_scales = layouts.nvfp4_tensors(tensors)
            weight = float4.pack_nvfp4(codes, scales, layouts.scale_of_each_row(global_scales, layer.logical_widths))
        _store(layer, weight, ["weight", "weight_packed", "weight_scale"])


def _is_served(layer: nn.Module, method: Any) -> bool:
    if isinstance(method, _NEED_NO_KERNEL):
        return True
    # A method that wraps another, as for Hadamard rotations, calls ops of vLLM's own builds around our kernel.
    return bool(ours(layer)) and not hasattr(method, "quant_method")


def refuse_unserved_layers(model: nn.Module) -> None:
    """Refuses quantised layers that none of our kernels took. Their op would be missing at the first request."""
    for name, layer in model.named_modules():
        method = vars(layer).get("quant_method")  # A LoRA wrapper would forward `getattr` to the layer that it wraps.
        if isinstance(method, QuantizeMethodBase) and not _is_served(layer, method):
            cause = method if hasattr(method, "quant_method") else getattr(layer, "scheme", method)
            raise not_served(f"{type(cause).__name__}, which {name} has")
