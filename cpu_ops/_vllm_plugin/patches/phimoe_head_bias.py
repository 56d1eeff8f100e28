"""Adds the bias of Phi-3.5-MoE's LM head to its logits. vLLM loads the bias, but leaves it out.

Way out: PhiMoEForCausalLM passes the bias to its logits processor.
"""

from typing import Any

from torch import Tensor

from cpu_ops._vllm_plugin.patches.mechanism import Patch, with_value


def _compute_logits(self: Any, hidden_states: Tensor) -> Tensor:
    return self.logits_processor(self.lm_head, hidden_states, self.lm_head.bias)


PATCH = Patch({"vllm.model_executor.models.phimoe:PhiMoEForCausalLM.compute_logits": with_value(_compute_logits)})
