"""Says that GGUF is not served, when vLLM has failed on a model that is in that format."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cpu_ops._vllm_plugin import refusals
from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target


def _is_gguf(model: str) -> bool:
    path = Path(model)
    if path.is_dir():
        return any(path.glob("*.gguf")) and not (path / "config.json").exists()
    return "gguf" in path.name.lower()  # A file, or a repository such as "owner/name-GGUF:Q4_K_M".


def _explain_failure(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def create_engine_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(arguments, *args, **kwargs)
        except (OSError, ValueError) as error:
            if _is_gguf(arguments.model) and not refusals.find(error):
                raise ValueError(
                    f"cpu-ops does not serve GGUF models such as {arguments.model}; give it the model's safetensors "
                    "checkpoint, plain or quantised with GPTQ, AWQ, FP8 or compressed-tensors"
                ) from error
            raise

    return create_engine_config


PATCH = Patch(
    reason="vLLM only complains that a GGUF model has no config.json, and does so before it asks the platform anything "
    "about the model.",
    way_out="cpu-ops loads GGUF, or vLLM names the format in its own error.",
    targets=[
        Target(
            "vllm.engine.arg_utils:EngineArgs.create_engine_config", "self, usage_context, headless", _explain_failure
        )
    ],
)
