"""Makes vLLM size the state pages for our ops, and refuses the settings that those cannot obey."""

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig


def has_state(model: "ModelConfig | None") -> bool:
    # `has_inner_state` describes the model's class, and is also true of a Granite 4.0 that has only attention layers.
    return bool(model and (model.is_hybrid or (model.has_inner_state and model.is_attention_free)))


def runs_on_our_ops(config: "VllmConfig") -> bool:
    """Whether those recurrent layers that we have ops for are to use them. vLLM's Triton runner keeps its own."""
    from cpu_ops._vllm_plugin import stock_build

    return has_state(config.model_config) and not (_obstacle(config) or stock_build.features_of_triton_runner(config))


def _obstacle(config: "VllmConfig") -> str | None:
    """A state that is rounded between steps would make a result depend on where its prompt was cut."""
    cache, model = config.cache_config, config.model_config
    if cache.mamba_ssm_cache_dtype not in ("auto", "float32"):
        return f"a recurrent state in {cache.mamba_ssm_cache_dtype} (--mamba-ssm-cache-dtype float32 is served)"
    if cache.mamba_cache_dtype != "auto" and getattr(torch, cache.mamba_cache_dtype, None) != model.dtype:
        return f"--mamba-cache-dtype {cache.mamba_cache_dtype} for a model in {model.dtype}"
    if cache.use_replayssm:
        return "--use-replayssm"
    return None


def update_config(config: "VllmConfig") -> None:
    from cpu_ops._vllm_plugin import stock_build

    if has_state(config.model_config) and (obstacle := _obstacle(config)):
        stock_build.require(obstacle)
    else:
        config.cache_config.mamba_ssm_cache_dtype = "float32"
