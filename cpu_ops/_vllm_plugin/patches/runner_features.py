"""Tells vLLM's checks what our runner adds to theirs, and that it serves beam search while it speculates.

vLLM refuses those features on the runner that ours extends. It also refuses requests that its own rejection sampler
cannot serve, but we sample every row as usual.
Way out: vLLM asks the platform what its runner can do.
"""

import copy
from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch

SERVED = ("speculative decoding", "prompt embeddings", "custom logits processors")


def _without_our_features(stock: Callable[..., list[str]]) -> Callable[..., list[str]]:
    return lambda self: [feature for feature in stock(self) if feature not in SERVED]


def _allow_beam_allowlists(stock: Callable[..., None]) -> Callable[..., None]:
    def configure_logprobs(self: Any, sampling_params: Any, config: Any) -> None:
        config = copy.copy(config)
        config.speculative_config = None
        stock(self, sampling_params, config)

    return configure_logprobs


PATCH = Patch(
    {
        "vllm.config:VllmConfig._get_standalone_cpu_model_runner_unsupported_features": _without_our_features,
        "vllm.sampling_params:BeamSearchParams.configure_logprobs": _allow_beam_allowlists,
    }
)
