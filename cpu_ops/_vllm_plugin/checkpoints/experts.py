"""Puts each MoE layer on our op. One of vLLM's methods still loads its weights, which we then pack."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

from cpu_ops._ops.moe import Experts, pack_experts
from cpu_ops._vllm_plugin import follows
from cpu_ops._vllm_plugin.checkpoints.expert_readers import READERS
from cpu_ops._vllm_plugin.layers import moe
from cpu_ops._vllm_plugin.layers.base import free
from cpu_ops._vllm_plugin.patches import moe_kernel_search, moe_method
from cpu_ops._vllm_plugin.refusal import not_served

# The methods whose every tensor has an entry for each row, so that gpt-oss's gate and up rows can be taken apart.
_READ_INTERLEAVED_ROWS = ("UnquantizedFusedMoEMethod", "GptOssMxfp4MoEMethod", "ExpertsAtLoad")


class _Method:
    """What we override in each of vLLM's methods."""

    is_monolithic = False
    supports_eplb = False

    @follows("vllm.model_executor.layers.fused_moe:FusedMoEMethodBase.maybe_roundup_sizes")
    def maybe_roundup_sizes(self, hidden: int, inner: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return hidden, inner

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return FUSED_MOE_UNQUANTIZED_CONFIG

    def process_weights_after_loading(self, layer: Any) -> None:
        if any(parameter.numel() for parameter in moe.parameters_of(layer, "w2").values()):  # Else they are packed.
            moe.attach(layer, [_pack(self, layer, "w13")], _pack(self, layer, "w2"))

    @follows("vllm.model_executor.layers.fused_moe:FusedMoEMethodBase.apply")
    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any) -> Tensor:
        return layer.cpu_ops.forward(layer, x, topk_weights, topk_ids)


def _pack(method: Any, layer: Any, projection: str) -> Experts:
    parameters = moe.parameters_of(layer, projection)
    tensors = {key: parameter.data for key, parameter in parameters.items()}
    if projection == "w13" and layer.activation.value == "swigluoai":  # gpt-oss interleaves gate and up rows.
        tensors = {key: torch.cat([tensor[:, 0::2], tensor[:, 1::2]], 1) for key, tensor in tensors.items()}
    arguments, scheme = READERS[type(method).__name__](method, projection, tensors)
    bias = tensors["bias"].to(layer.params_dtype) if "bias" in tensors else None
    packed = pack_experts(*arguments, bias=bias, **scheme)
    del tensors, arguments
    free(*parameters.values())
    return packed


def choose_method(layer: Any, stock_choice: Callable[[], Any]) -> Any:
    activation = layer.activation.value
    if activation not in moe.ACTIVATIONS or (layer.swiglu_limit is not None and activation != "swigluoai"):
        raise not_served(f"experts with the activation {activation}")
    moe_kernel_search.PATCH.apply()
    try:
        method = stock_choice()
    except NotImplementedError as error:  # A method that we do not know has searched for a kernel in vain.
        raise not_served(f"the quantised experts of {layer.layer_name} ({str(error).rstrip('.')})") from None
    name = type(method).__name__
    if name not in READERS or (activation == "swigluoai" and name not in _READ_INTERLEAVED_ROWS):
        raise not_served(f"the quantised experts of {layer.layer_name} ({name})")
    moe_method.override(method, _Method)
    return method
