"""Makes vLLM's CPU router obey the bias with which some models choose their experts, as its GPU routers do.

With softmax scores and no groups of experts, as in ERNIE 4.5, the router leaves the bias out and so picks the wrong
experts. Its path for groups has the bias, so we give it one group.
Way out: CPURouter applies the bias on every path.
"""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _with_bias(stock: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        is_plain_softmax = self.scoring_func == "softmax" and not (
            self.use_grouped_topk or self.custom_routing_function
        )
        if is_plain_softmax and self.e_score_correction_bias is not None:
            self.use_grouped_topk, self.num_expert_group, self.topk_group = True, 1, 1

    return __init__


PATCH = Patch({"vllm.model_executor.layers.fused_moe.router.cpu_router:CPURouter.__init__": _with_bias})
