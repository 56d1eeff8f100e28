"""Builds the user's logits processors: those named by --logits-processors, and those installed as entry points."""

import importlib.metadata
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor

from cpu_ops._vllm_plugin import follows

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig


@dataclass(frozen=True)
class _HostAndDevice:
    """vLLM's interface gives a processor tensors that have a copy on each side. Here all are the same memory."""

    cpu: Tensor

    @property
    def gpu(self) -> Tensor:
        return self.cpu

    @property
    def np(self) -> Any:
        return self.cpu.numpy()


def are_used(model: "ModelConfig") -> bool:
    installed = importlib.metadata.entry_points(group="vllm.logits_processors")
    return bool(model.logits_processors or (model.runner_type == "generate" and installed))


@follows("vllm.v1.worker.gpu.sample.logits_processor:LogitsProcRequestState")
def build(config: "VllmConfig", requests: Any) -> list[Any]:
    """`requests` is the runner's table of requests."""
    from vllm.v1.worker.gpu.sample.logits_processor import build_custom_logits_processors

    tensors = {
        x: _HostAndDevice(getattr(requests, x)) for x in ("all_token_ids", "prompt_len", "prefill_len", "total_len")
    }
    sizes = {name: getattr(requests, name) for name in ("device", "max_num_reqs", "vocab_size")}
    model, states = config.model_config, cast(Any, SimpleNamespace(**tensors, **sizes))
    return build_custom_logits_processors(config, states, model.runner_type == "pooling", model.logits_processors or ())
