"""Routes tokens for LongCat, some of whose experts have no weights and only return their input.

vLLM has this router only as CUDA and Triton kernels.
Way out: ZeroExpertRouter has a form in plain torch.
"""

from typing import Any

from torch import Tensor

from cpu_ops._ops.moe import route
from cpu_ops._vllm_plugin.patches.mechanism import Patch, with_value
from cpu_ops._vllm_plugin.refusal import not_served


def _compute_routing(self: Any, hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any) -> Any:
    if (self.zero_expert_type, self.scoring_func) != ("identity", "softmax"):
        raise not_served(f"{self.zero_expert_type} experts with {self.scoring_func} scores")
    bias, scale = self.e_score_correction_bias, float(self.routed_scaling_factor)
    ids, weights = route(router_logits, self.top_k, bias=bias, renormalizes=bool(self.renormalize), scale=scale)
    is_identity = ids >= self.num_logical_experts
    self._zero_expert_output = (hidden_states * (weights * is_identity).sum(1, keepdim=True)).to(hidden_states.dtype)
    return weights.masked_fill(is_identity, 0), ids.masked_fill(is_identity, 0)


_ROUTER = "vllm.model_executor.layers.fused_moe.router.zero_expert_router:ZeroExpertRouter"

PATCH = Patch({f"{_ROUTER}._compute_routing": with_value(_compute_routing)})
