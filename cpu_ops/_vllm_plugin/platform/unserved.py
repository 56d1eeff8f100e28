"""Refuses what the configuration alone shows that we cannot serve, before any weight is read."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.config.quantization import resolve_quantization_config

from cpu_ops._vllm_plugin.checkpoints import AT_LOAD
from cpu_ops._vllm_plugin.layers.recurrent import has_state
from cpu_ops._vllm_plugin.platform.compatibility import BATCH_INVARIANCE, HEAD_DTYPE, KV_CONNECTOR, require
from cpu_ops._vllm_plugin.refusal import Refusal, not_served
from cpu_ops._vllm_plugin.worker import connectors

_FOR_CHECKPOINTS = (
    *("compressed-tensors", "fp8", "gpt_oss_mxfp4", "modelopt", "modelopt_fp4", "inc"),
    *("gptq", "auto_gptq", "gptq_marlin", "awq", "auto_awq", "awq_marlin"),
)
# These quantise a plain checkpoint as it loads. vLLM calls that online quantisation.
_ONLINE = ("fp8_per_tensor", "fp8_per_channel", "fp8_per_block")
_WHAT_QUANTISES = f"(it quantises a plain checkpoint only with {', '.join(AT_LOAD + _ONLINE)})"

# vLLM imports these only when a request needs them, and on Power they are usually missing.
_GRAMMAR_LIBRARIES = {"guidance": "llguidance", "outlines": "outlines_core"}


def refuse(config: VllmConfig) -> None:
    model = config.model_config
    for what in (*_features(config), *_recurrent_states(config), *_connectors(config), *_quantization(model)):
        raise not_served(what)
    if envs.VLLM_BATCH_INVARIANT:
        require(BATCH_INVARIANCE, config, "VLLM_BATCH_INVARIANT=1")
    if config.kv_transfer_config:
        require(KV_CONNECTOR, config, "--kv-transfer-config")
    if model.runner_type == "generate" and model.head_dtype != model.dtype:
        require(HEAD_DTYPE, config, f"a head_dtype of {model.head_dtype}")
    if model.quantization_config and model.quantization in AT_LOAD:
        raise Refusal(f"cpu-ops takes no --quantization-config with --quantization {model.quantization}")
    backend = config.structured_outputs_config.backend
    if (library := _GRAMMAR_LIBRARIES.get(backend)) and not importlib.util.find_spec(library):
        raise Refusal(
            f"cpu-ops cannot use the {backend} back end for structured output, since {library} is not installed; "
            "install it, or use xgrammar"
        )


def _features(config: VllmConfig) -> Iterator[str]:
    yield from config._get_standalone_cpu_model_runner_unsupported_features()
    if hasattr(config.model_config.hf_text_config, "index_topk"):
        yield "sparse latent attention"
    if (lora := config.lora_config) and config.model_config.is_moe:
        if lora.fully_sharded_loras:
            yield "--fully-sharded-loras for a model with experts"
        if lora.enable_moe_shared_loras:
            yield "--enable-moe-shared-loras"
        parallel = config.parallel_config
        ranks = parallel.tensor_parallel_size * parallel.data_parallel_size
        # vLLM would give some ranks the adapters of other experts.
        if parallel.enable_expert_parallel and config.model_config.get_num_experts() % ranks:
            yield f"LoRA with experts that {ranks} expert-parallel ranks cannot share equally"
        if parallel.data_parallel_size > 1:  # Experts then get the tokens of all replicas, but not their adapters.
            yield "LoRA with data-parallel experts"
    if config.weight_transfer_config:
        yield "--weight-transfer-config, which writes to weights that it has packed (call reload_weights instead)"
    if config.cache_config.kv_offloading_size is not None:
        yield "--kv-offloading-size, since its KV cache is in the host's memory already (--kv-cache-memory-bytes)"
    if config.model_share_config:
        yield "--model-share-config, which copies parameters that it has emptied"
    if not isinstance(config.additional_config, dict):
        yield "an additional_config that is not a dict"


def _recurrent_states(config: VllmConfig) -> Iterator[str]:
    """A state that is rounded between steps would make a result depend on where its prompt was cut."""
    cache, model = config.cache_config, config.model_config
    if not has_state(model):
        return
    if cache.mamba_ssm_cache_dtype not in ("auto", "float32"):
        yield f"a recurrent state in {cache.mamba_ssm_cache_dtype} (--mamba-ssm-cache-dtype float32 is served)"
    if cache.mamba_cache_dtype != "auto" and f"torch.{cache.mamba_cache_dtype}" != str(model.dtype):
        yield f"--mamba-cache-dtype {cache.mamba_cache_dtype} for a model in {model.dtype}"
    if cache.use_replayssm:
        yield "--use-replayssm"


def _connectors(config: VllmConfig) -> Iterator[str]:
    for transfer in connectors.each_of(config):
        name, known = transfer.kv_connector, connectors.MOVE_WHOLE_BLOCKS
        if name not in known or transfer.kv_connector_module_path:
            yield f"the KV connector {name} (only {', '.join(known)} are known to move whole blocks)"
        if transfer.enable_permute_local_kv:
            yield "enable_permute_local_kv, which reorders the inside of a block"
        if name in connectors.NIXL and not transfer.get_from_extra_config("enforce_handshake_compat", True):
            yield "enforce_handshake_compat=false, which lets in a peer with another block layout"


def _quantization(model: ModelConfig) -> Iterator[str]:
    """Checks what the names alone show. Each layer is checked again once it is built."""
    if model.quantization not in (None, "online", *_FOR_CHECKPOINTS, *_ONLINE, *AT_LOAD):
        if model.is_quantized:
            yield f"checkpoints quantised with {model.quantization}"
        yield f"--quantization {model.quantization} {_WHAT_QUANTISES}"
    asked: Any = model.quantization_config
    if asked:
        ours: list[Any] = [resolve_quantization_config(name, None) for name in _ONLINE]
        weights = [None, *(x.linear.weight for x in ours)]
        for scheme in (asked.linear, *(asked.targets or {}).values()):  # A target has a scheme or a scheme's name.
            if scheme and (scheme not in _ONLINE if isinstance(scheme, str) else scheme.weight not in weights):
                yield f"--quantization-config with {scheme} {_WHAT_QUANTISES}"
