"""A layer of experts on our op. patches/router.py chooses them, and checkpoints/experts.py reads their weights."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

from cpu_ops._ops.moe import Experts, activate, expert_linear, moe
from cpu_ops._vllm_plugin.layers.base import OurLayer, free
from cpu_ops._vllm_plugin.layers.lora import ExpertAdapters
from cpu_ops._weights.formats.floating import FloatFormat
from cpu_ops._weights.packed_weight import PackedWeight

# From vLLM's names to those of our op.
ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "swigluoai": "clamped_swiglu",
    "relu2_no_mul": "squared_relu",
}


def parameters_of(module: Any, projection: str) -> dict[str, Any]:
    """Returns the parameters of one projection, "w13" for gate and up or "w2" for down, without that prefix."""
    named = module.named_parameters(recurse=False)
    return {name.removeprefix(f"{projection}_"): x for name, x in named if name.startswith(f"{projection}_")}


def is_router(name: str) -> bool:
    """Whether a linear layer chooses experts. Those are tiny, and rounding would change their choices."""
    return name.endswith((".gate", ".router", ".router.proj", ".shared_expert_gate"))


def attach(module: Any, gate_up: list[Experts], down: Experts) -> None:
    """Makes a module run on these, and frees its parameters. Gate and up are apart only if they differ in type."""
    module.quant_method.moe_quant_config = FUSED_MOE_UNQUANTIZED_CONFIG
    module.cpu_ops = MoE(gate_up, down, ACTIVATIONS[module.activation.value])
    free(*parameters_of(module, "w13").values(), *parameters_of(module, "w2").values())


class MoE(OurLayer):
    kind = "expert"

    def __init__(self, gate_up: list[Experts], down: Experts, activation: str) -> None:
        self.gate_up, self.down, self.activation = gate_up, down, activation
        self.adapters: ExpertAdapters | None = None
        self.can_unpack = len(gate_up) == 1 and all(isinstance(x.weight._format, FloatFormat) for x in (*gate_up, down))
        self._gate_up_rows = down.weight.shape[1] * (1 if activation == "squared_relu" else 2)

    def forward(self, module: Any, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if module.expert_map is not None:
            ids = module.expert_map[ids]
        if module.apply_router_weight_on_input:  # vLLM allows this only with one expert for each token.
            x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        if len(self.gate_up) == 1 and not self.adapters:
            return moe(x, ids, weights, self.gate_up[0], self.down, self.activation)
        return self._unfused(x, weights, ids)

    def _unfused(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        rows = self._gate_up_rows // len(self.gate_up)
        gate_up = torch.cat([expert_linear(x, ids, part, rows) for part in self.gate_up], 1)
        if self.adapters:
            chosen = self.adapters.choose(ids)
            self.adapters.add_to_gate_up(gate_up, x.repeat_interleave(ids.shape[1], 0), chosen)
        inner = activate(gate_up, self.activation)
        outputs = expert_linear(inner, ids.reshape(-1, 1), self.down, x.shape[1])
        if self.adapters:
            self.adapters.add_to_down(outputs, inner, chosen)
        terms = outputs.unflatten(0, (-1, ids.shape[1])).float() * weights[..., None]
        return functools.reduce(torch.add, terms.unbind(1)).to(
            x.dtype
        )  # The order of torch's sum depends on the batch.

    def packed_weights(self) -> Iterator[tuple[PackedWeight, int]]:
        yield from ((part.weight, 2 // len(self.gate_up) * part.experts) for part in self.gate_up)
        yield self.down.weight, self.down.experts

    def unpack(self, module: Any) -> None:
        [gate_up] = self.gate_up
        for name, packed, rows in (("w13", gate_up, self._gate_up_rows), ("w2", self.down, gate_up.weight.shape[1])):
            padded = packed.weight.unpack().unflatten(0, (packed.experts, -1))
            for key, parameter in parameters_of(module, name).items():
                tensor: Any = packed.bias if key == "bias" else padded[:, :rows]
                if name == "w13" and self.activation == "clamped_swiglu":  # gpt-oss interleaves gate and up rows.
                    tensor = torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)
                parameter.data = tensor.contiguous()

    def pack(self, module: Any) -> None:
        module.quant_method.process_weights_after_loading(module)
