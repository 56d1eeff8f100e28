"""Lets vLLM describe a MoE layer whose experts have no gate, as Nemotron-H's have not."""

import contextlib
from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target


def _allow(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    def __post_init__(self: Any) -> None:
        # The refusal is its last statement, and the only error of this type.
        with contextlib.suppress(NotImplementedError) if not self.is_act_and_mul else contextlib.nullcontext():
            stock(self)

    return __post_init__


PATCH = Patch(
    reason="vLLM refuses such experts on a CPU before it asks for a kernel.",
    way_out="vLLM leaves that refusal to its kernels.",
    targets=[Target("vllm.model_executor.layers.fused_moe.config:FusedMoEConfig.__post_init__", "self", _allow)],
)
