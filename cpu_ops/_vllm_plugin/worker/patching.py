"""Applies the patches that a worker needs, for the life of its process."""

import importlib

from vllm.config import VllmConfig

from cpu_ops._vllm_plugin.checkpoints import experts
from cpu_ops._vllm_plugin.checkpoints.linear_kernels import Float4Kernel, Float8Kernel, Int8Kernel, MixedPrecisionKernel
from cpu_ops._vllm_plugin.checkpoints.saved import reading
from cpu_ops._vllm_plugin.layers.lora import ExpertAdapters
from cpu_ops._vllm_plugin.layers.recurrent import has_state
from cpu_ops._vllm_plugin.patches import (
    auto_round,
    draft_states,
    expert_adapters,
    float4_kernels,
    linear_kernels,
    moe_method,
    runner_classes,
    saved_checkpoints,
    scalar_tails,
)
from cpu_ops._vllm_plugin.runner.model_runner import ModelRunner
from cpu_ops._vllm_plugin.runner.sampler import Sampler, WatermarkSampler

_FOR_EVERY_MODEL = (
    *("batch_invariance", "cut_libraries", "encoder_attention", "fp8_scales", "graph_key"),
    *("latent_attention", "logprobs", "quantized_embedding", "router", "saved_transformers_graph"),
    *("kv_cache_allocation", "stock_packing"),
)
# Each of these imports its model's code.
_BY_MODEL_TYPE = {
    "colpali": ["colpali_bias"],
    "gemma3n_text": ["gemma3n_text"],
    "laguna": ["laguna_router_bias"],
    "longcat_flash": ["zero_experts"],
    "phimoe": ["phimoe_head_bias"],
}


def apply(config: VllmConfig) -> None:
    model = config.model_config
    for name in (*_FOR_EVERY_MODEL, *_BY_MODEL_TYPE.get(model.hf_config.model_type, ())):
        importlib.import_module(f"cpu_ops._vllm_plugin.patches.{name}").PATCH.apply()
    if model.quantization == "inc":
        auto_round.PATCH.apply()
    if config.lora_config:
        expert_adapters.PATCH.apply(ExpertAdapters)
    if has_state(model):
        draft_states.PATCH.apply()
    saved_checkpoints.PATCH.apply(reading.with_stand_ins)
    scalar_tails.apply()
    float4_kernels.PATCH.apply(Float4Kernel)
    linear_kernels.PATCH.apply(MixedPrecisionKernel, Int8Kernel, Float8Kernel)
    moe_method.PATCH.apply(experts.choose_method)
    runner_classes.PATCH.apply(ModelRunner, Sampler, WatermarkSampler)
