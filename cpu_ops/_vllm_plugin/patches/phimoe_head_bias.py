"""Adds the bias of Phi-3.5-MoE's LM head to its logits."""

from typing import Any

from torch import Tensor

from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target


def _compute_logits(self: Any, hidden_states: Tensor) -> Tensor:
    return self.logits_processor(self.lm_head, hidden_states, self.lm_head.bias)


PATCH = Patch(
    reason="vLLM loads the bias, but leaves it out.",
    way_out="PhiMoEForCausalLM passes the bias to its logits processor.",
    targets=[
        Target(
            "vllm.model_executor.models.phimoe:PhiMoEForCausalLM.compute_logits",
            "self, hidden_states",
            lambda stock: _compute_logits,
        )
    ],
)
