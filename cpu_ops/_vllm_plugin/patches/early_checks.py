"""Gets two of our defaults past what vLLM does with a configuration before it shows that to the platform.

It takes a checkpoint's preference for a rounded recurrent state as if the user had asked for it. And it refuses metrics
of speculation unless that was given as a flag, before we have turned it on.
Way out: the platform's defaults come first.
"""

import functools
from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch
from cpu_ops._vllm_plugin.refusal import Refusal


def _keeping_the_users_state(stock: Callable[..., None]) -> Callable[..., None]:
    def verify(config: Any) -> None:
        asked = config.cache_config.mamba_ssm_cache_dtype
        stock(config)
        config.cache_config.mamba_ssm_cache_dtype = "float32" if asked == "auto" else asked

    return verify


def _checking_metrics_last(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def post_init(config: Any) -> None:
        watching = config.observability_config
        level, watching.per_request_spec_decode_metrics = watching.per_request_spec_decode_metrics, "none"
        try:
            stock(config)
        finally:
            watching.per_request_spec_decode_metrics = level
        if level != "none" and not config.speculative_config:
            raise Refusal("cpu-ops cannot obey --per-request-spec-decode-metrics, since speculation is off")

    return post_init


PATCH = Patch(
    {
        "vllm.config:VllmConfig.try_verify_and_update_config": _keeping_the_users_state,
        "vllm.config:VllmConfig.__post_init__": _checking_metrics_last,
    }
)
