"""Chooses experts with our op, unless a model brings a routing function of its own.

vLLM's CPU router also leaves out the bias with which some models choose, as ERNIE 4.5 does, if their scores are a
softmax with no groups of experts. It then picks the wrong ones.
Way out: vLLM asks the platform for its router.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cpu_ops._ops.moe import route
from cpu_ops._vllm_plugin import follows
from cpu_ops._vllm_plugin.patches.mechanism import Patch

_METHOD = "vllm.model_executor.layers.fused_moe.router.cpu_router:CPURouter._compute_routing"


def _on_our_op(stock: Callable[..., Any]) -> Callable[..., Any]:
    @follows("vllm.model_executor.layers.fused_moe.router.cpu_router:CPURouter._compute_routing")
    def _compute_routing(self: Any, hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        has_groups, bias = self.use_grouped_topk, self.e_score_correction_bias
        if self.scoring_func not in ("softmax", "sigmoid") or (self.custom_routing_function and not has_groups):
            return stock(self, hidden_states, router_logits, *args, **kwargs)
        is_plain_softmax = self.scoring_func == "softmax" and not has_groups and bias is None
        ids, weights = route(
            router_logits,
            self.top_k,
            uses_sigmoid=self.scoring_func == "sigmoid",
            bias=None if bias is None else bias.flatten(),
            clusters=self.num_expert_group if has_groups else 1,
            top_clusters=self.topk_group if has_groups else 1,
            renormalizes=bool(self.renormalize),
            scale=1.0 if is_plain_softmax else float(self.routed_scaling_factor),
        )
        return weights, ids

    return _compute_routing


PATCH = Patch({_METHOD: _on_our_op})
