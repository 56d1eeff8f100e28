"""Our kernels for quantised linear layers, which vLLM's quantisation methods choose from."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.ScaledMMLinearKernel import (
    Int8ScaledMMLinearKernel,
    ScaledMMLinearKernel,
)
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
from cpu_ops._vllm_plugin import allocator, stock_build
from cpu_ops._vllm_plugin.layers import batch_invariance, linear
from cpu_ops._vllm_plugin.quantization import checkpoints, float4, zentorch

# The compressed-tensors schemes that MixedPrecisionKernel computes correctly. Others reach it too, and are refused.
_MIXED_SCHEMES = ("CompressedTensorsWNA16", "CompressedTensorsWNA8Int", "CompressedTensorsW4A8Int")

# The methods that need none of the kernels in this file.
_NEED_NO_KERNEL = (
    UnquantizedLinearMethod,
    UnquantizedEmbeddingMethod,
    CompressedTensorsEmbeddingWNA16Int,  # patches/quantized_embedding.py serves it.
    BaseKVCacheMethod,  # It only holds the cache's scales.
    FusedMoEMethodBase,  # `moe.choose_method` has already taken, borrowed or refused it.
)


class _Kernel:
    """The base of our kernels. After loading, `layer.cpu_ops_weight` is the packed weight, or None under zentorch."""

    config: Any
    _zentorch: Any = None

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def _store(self, layer: Any, weight: cpu_ops.PackedWeight, names: list[str | None], offered: Any = None) -> None:
        """Stores the weight and frees the parameters in `names`, unless the `offered` zentorch kernel works."""
        if linear.vllm_reads_weight(layer):
            layer.cpu_ops_weight = weight  # The parameters must stay, and in the checkpoint's layout.
        elif offered is not None and zentorch.takes_over(offered, layer, weight):
            self._zentorch, layer.cpu_ops_weight = offered, None
        else:
            layer.cpu_ops_weight = weight
            for parameter in (getattr(layer, name or "", None) for name in names):
                if parameter is not None:
                    parameter.data = torch.empty(0, dtype=parameter.dtype)
        allocator.release_free_memory()

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._zentorch is not None:
            return self._zentorch.apply_weights(layer, x, bias)
        return cpu_ops.linear(x, layer.cpu_ops_weight, bias)


class Int8Kernel(_Kernel, Int8ScaledMMLinearKernel):
    def process_weights_after_loading(self, layer: Any) -> None:
        values, scales, input_scale, input_zero_point, _ = self._get_layer_params(layer)
        weight = cpu_ops.pack_quantized(
            values.data,
            checkpoints.scale_of_each_row(scales, layer.logical_widths),
            bits=8,
            activations="int8" if self.config.input_symmetric else "int8_asymmetric",
            input_scale=input_scale,
            input_zero_point=input_zero_point,
        )
        self._store(layer, weight, self.layer_param_names[:2], zentorch.int8_kernel(self))


class MixedPrecisionKernel(_Kernel, MPLinearKernel):
    """GPTQ, AWQ, and compressed-tensors' integer weights."""

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        types = (
            scalar_types.uint4,
            scalar_types.uint4b8,
            scalar_types.int4,
            scalar_types.uint8,
            scalar_types.uint8b128,
        )
        if config.weight_type not in types:
            return False, f"cpu-ops takes integers of 4 or 8 bits, but these are {config.weight_type}"
        if config.group_size not in (-1, config.partition_weight_shape[0]) and config.group_size % 32 != 0:
            return False, f"cpu-ops takes groups that are multiples of 32, but these are of {config.group_size}"
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        activations = self._activations(getattr(layer, "scheme", None))
        values, scales, zero_points = self._get_weight_params(layer)
        arguments = checkpoints.mixed_precision(values, scales, zero_points, self.config)
        weight = cpu_ops.pack_quantized(**arguments, activations=activations)
        names = [self.w_q_name, self.w_s_name, self.w_zp_name]
        self._store(layer, weight, names, zentorch.int4_kernel(self, layer, activations))

    def _activations(self, scheme: Any) -> str:
        if scheme is not None and type(scheme).__name__ not in _MIXED_SCHEMES:
            raise ValueError(f"cpu-ops does not serve the scheme {type(scheme).__name__}")
        if hasattr(scheme, "input_symmetric"):
            return "int8" if scheme.input_symmetric else "int8_asymmetric"
        # We quantise activations by row. If the checkpoint asks for groups, that would be too coarse: they stay float.
        asked = getattr(getattr(scheme, "input_quant", None), "strategy", None) == "token"
        return "int8" if asked or (self.config.weight_type.size_bits == 4 and settings.int4_takes_int8()) else "float"


class Float8Kernel(_Kernel, ScaledMMLinearKernel):
    """Leaves activations unquantised: no CPU that we support multiplies FP8, so rounding would only lose accuracy."""

    def __init__(self, config: Any, layer_param_names: Any = ()) -> None:
        super().__init__(config, layer_param_names)

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> None:
        return None

    def _get_layer_params(self, layer: Any) -> tuple[Tensor, Tensor]:
        return layer.weight, layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale

    def process_weights_after_loading(self, layer: Any) -> None:
        values, scales = (parameter.data for parameter in self._get_layer_params(layer))
        if block := layer.weight_block_size:
            weight = cpu_ops.pack_quantized(values, scales.float(), bits=8, block=tuple(block))
        else:  # vLLM has transposed these.
            weight = cpu_ops.pack_quantized(
                values.T, checkpoints.scale_of_each_row(scales, layer.logical_widths), bits=8
            )
        self._store(layer, weight, ["weight", "weight_scale", "weight_scale_inv"])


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
            codes, global_scales = checkpoints.nvfp4_tensors(tensors)
            weight = float4.pack_nvfp4(
                codes, scales, checkpoints.scale_of_each_row(global_scales, layer.logical_widths)
            )
        self._store(layer, weight, ["weight", "weight_packed", "weight_scale"])


def _is_served(layer: nn.Module, method: Any) -> bool:
    if isinstance(method, _NEED_NO_KERNEL):
        return True
    # A method that wraps another, as for Hadamard rotations, calls ops of vLLM's own builds around our kernel.
    return "cpu_ops_weight" in vars(layer) and not hasattr(method, "quant_method")


def refuse_unserved_layers(model: nn.Module) -> None:
    """Refuses quantised layers that none of our kernels took. Their op would be missing at the first request."""
    for name, layer in model.named_modules():
        method = vars(layer).get("quant_method")  # A LoRA wrapper would forward `getattr` to the layer that it wraps.
        if isinstance(method, QuantizeMethodBase) and not _is_served(layer, method):
            cause = method if hasattr(method, "quant_method") else getattr(layer, "scheme", method)
            stock_build.require(f"{type(cause).__name__}, which {name} has,")
            batch_invariance.note_borrowed_layer(f"{type(cause).__name__}, which {name} has")
