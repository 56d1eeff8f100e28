"""Puts MoE layers on our kernels. vLLM's own methods still load the weights, and its router chooses the experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

from cpu_ops._ops.moe import Experts, moe, pack_experts
from cpu_ops._vllm_plugin import allocator, stock_build
from cpu_ops._vllm_plugin.layers import batch_invariance
from cpu_ops._vllm_plugin.patches import moe_kernel_search
from cpu_ops._vllm_plugin.quantization import checkpoints
from cpu_ops._weights.formats.floating import FloatFormat

# From vLLM's names to those of our op.
_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "swigluoai": "clamped_swiglu",
    "relu2_no_mul": "squared_relu",
}

# The methods whose every tensor has an entry for each row, so that gpt-oss's gate and up rows can be taken apart.
_READ_INTERLEAVED_ROWS = ("UnquantizedFusedMoEMethod", "GptOssMxfp4MoEMethod", "ExpertsAtLoad")


def _parameters(layer: Any, projection: str) -> dict[str, Any]:
    """Returns the parameters of one projection, "w13" for gate and up or "w2" for down, without that prefix."""
    named = layer.named_parameters(recurse=False)
    return {name.removeprefix(f"{projection}_"): x for name, x in named if name.startswith(f"{projection}_")}


def is_router(name: str) -> bool:
    """Whether a linear layer chooses experts. Those are tiny, and rounding would change their choices."""
    return name.endswith((".gate", ".router", ".shared_expert_gate"))


def _free(parameters: dict[str, Any]) -> None:
    for parameter in parameters.values():
        parameter.data = torch.empty(0, dtype=parameter.dtype)
    allocator.release_free_memory()


def set_experts(layer: Any, gate_up: Experts, down: Experts) -> None:
    """Makes a layer run on these, and frees its parameters."""
    layer.quant_method.moe_quant_config = FUSED_MOE_UNQUANTIZED_CONFIG
    layer.cpu_ops_activation = _ACTIVATIONS[layer.activation.value]
    layer.cpu_ops_gate_up, layer.cpu_ops_down = gate_up, down
    for projection in ("w13", "w2"):
        _free(_parameters(layer, projection))


class _Method:
    """What we override in each of vLLM's methods."""

    is_monolithic = False
    supports_eplb = False

    def maybe_roundup_sizes(self, hidden: int, inner: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return hidden, inner

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return FUSED_MOE_UNQUANTIZED_CONFIG

    def process_weights_after_loading(self, layer: Any) -> None:
        if not any(parameter.numel() for parameter in _parameters(layer, "w2").values()):
            return  # They are already packed.
        set_experts(layer, self._pack(layer, "w13"), self._pack(layer, "w2"))

    def _pack(self, layer: Any, name: str) -> Experts:
        parameters = _parameters(layer, name)
        tensors = {key: parameter.data for key, parameter in parameters.items()}
        if name == "w13" and layer.activation.value == "swigluoai":  # gpt-oss interleaves gate and up rows.
            tensors = {key: torch.cat([tensor[:, 0::2], tensor[:, 1::2]], 1) for key, tensor in tensors.items()}
        arguments, scheme = checkpoints.EXPERT_READERS[type(self).__name__](self, name, tensors)
        bias = tensors["bias"].to(layer.params_dtype) if "bias" in tensors else None
        packed = pack_experts(*arguments, bias=bias, **scheme)
        del tensors, arguments
        _free(parameters)
        return packed

    def can_unpack(self, layer: Any) -> bool:
        return all(isinstance(x.weight._format, FloatFormat) for x in (layer.cpu_ops_gate_up, layer.cpu_ops_down))

    def unpack(self, layer: Any) -> None:
        """Undoes `_pack`, for float experts."""
        gate_up, down = layer.cpu_ops_gate_up, layer.cpu_ops_down
        parts = 1 if layer.cpu_ops_activation == "squared_relu" else 2
        for name, packed, rows in (
            ("w13", gate_up, parts * down.weight.shape[1]),
            ("w2", down, gate_up.weight.shape[1]),
        ):
            padded = packed.weight.unpack().unflatten(0, (packed.experts, -1))
            for key, parameter in _parameters(layer, name).items():
                tensor = packed.bias if key == "bias" else padded[:, :rows]
                if name == "w13" and layer.activation.value == "swigluoai":
                    tensor = torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)
                parameter.data = tensor.contiguous()

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any) -> Tensor:
        if layer.expert_map is not None:
            topk_ids = layer.expert_map[topk_ids]
        if layer.apply_router_weight_on_input:  # vLLM allows this only with one expert for each token.
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        return moe(x, topk_ids, topk_weights, layer.cpu_ops_gate_up, layer.cpu_ops_down, layer.cpu_ops_activation)


def _subclass_with_overrides(stock: type) -> type:
    """Returns a subclass of one of vLLM's methods that has the members of `_Method`.

    It keeps the name, because vLLM's loaders tell layouts apart by that. The members are copied and not inherited,
    because Python does not let an existing object change to a class with a second base.
    """
    return type(stock.__name__, (stock,), {name: x for name, x in vars(_Method).items() if not name.startswith("__")})


def choose_method(layer: Any, stock_choice: Callable[[], Any]) -> Any:
    """Returns our method for this layer if we have one, and otherwise borrows vLLM's or refuses the layer."""
    if layer.moe_config.is_lora_enabled:
        stock_build.require("LoRA on MoE layers", triton=True)
        batch_invariance.note_borrowed_layer("LoRA on MoE layers")
        return stock_choice()
    activation = layer.activation.value
    feature = f"experts with the activation {activation}"
    if activation in _ACTIVATIONS and (layer.swiglu_limit is None or activation == "swigluoai"):
        try:
            with moe_kernel_search.PATCH.applied():
                method = stock_choice()
            name = type(method).__name__
        except NotImplementedError as error:  # A method that we do not know has searched for a kernel in vain.
            name = str(error)
        if name in checkpoints.EXPERT_READERS and (activation != "swigluoai" or name in _READ_INTERLEAVED_ROWS):
            method.__class__ = _subclass_with_overrides(type(method))
            return method
        feature = f"the quantised experts of {layer.layer_name} ({name})"
    stock_build.require(feature)
    batch_invariance.note_borrowed_layer(feature)
    return stock_choice()
