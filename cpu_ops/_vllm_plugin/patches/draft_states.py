"""Keeps vLLM from reserving recurrent states for drafts. Ours run on a copy of the state, and need none.

vLLM would give each request a page for each draft, and each page rows for the drafts' inputs to the convolution.
Way out: a recurrent layer says what it needs for drafts.
"""

import inspect
from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch, returning

_LAYERS = "vllm.model_executor.layers.mamba"


def _as_without_drafts(stock: Callable[..., Any]) -> Callable[..., Any]:
    def state_shape(*args: Any, **kwargs: Any) -> Any:
        return stock(**inspect.signature(stock).bind(*args, **kwargs).arguments | {"num_spec": 0})

    return state_shape


PATCH = Patch(
    {
        f"{_LAYERS}.abstract:get_mamba_num_speculative_blocks": returning(0),
        **{
            f"{_LAYERS}.mamba_utils:MambaStateShapeCalculator.{kind}_state_shape": _as_without_drafts
            for kind in ("mamba2", "short_conv", "gated_delta_net")
        },
    }
)
