"""Tells vLLM's checks what our runner adds to theirs, and that it serves every kind of request while it speculates."""

import copy
from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target
from cpu_ops._vllm_plugin.speculation import config as speculation

_ALWAYS_SERVED = ("prompt embeddings", "custom logits processors")


def _is_our_runner() -> bool:
    from vllm.platforms import current_platform

    return current_platform.uses_standalone_cpu_model_runner()


def _without_our_features(stock: Callable[..., list[str]]) -> Callable[..., list[str]]:
    def unsupported_features(self: Any) -> list[str]:
        features = (speculation.what_we_lack(self) if x == "speculative decoding" else x for x in stock(self))
        return [feature for feature in features if feature and feature not in _ALWAYS_SERVED]

    return unsupported_features


def _allow_beam_allowlists(stock: Callable[..., None]) -> Callable[..., None]:
    def configure_logprobs(self: Any, sampling_params: Any, config: Any) -> None:
        if _is_our_runner():
            config = copy.copy(config)
            config.speculative_config = None
        stock(self, sampling_params, config)

    return configure_logprobs


def _allow_min_p_and_bias(stock: Callable[..., None]) -> Callable[..., None]:
    return lambda self, speculative_config: stock(self, None if _is_our_runner() else speculative_config)


PATCH = Patch(
    reason="vLLM refuses speculation, prompt embeddings and custom logits processors on the runner that ours extends. "
    "It also refuses requests that its own rejection sampler cannot serve, but we sample every row as usual.",
    way_out="vLLM asks the platform what its runner can do.",
    targets=[
        Target(
            "vllm.config:VllmConfig._get_standalone_cpu_model_runner_unsupported_features",
            "self",
            _without_our_features,
        ),
        Target(
            "vllm.sampling_params:BeamSearchParams.configure_logprobs",
            "self, sampling_params, config",
            _allow_beam_allowlists,
        ),
        Target(
            "vllm.sampling_params:SamplingParams._validate_spec_decode",
            "self, speculative_config",
            _allow_min_p_and_bias,
            only_in="0.34",
        ),
    ],
)
