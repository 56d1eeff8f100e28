"""Turns CPU_OPS_SPECULATE into a configuration of vLLM's, and says which configurations our runner serves."""

from typing import Any

from vllm import envs
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig, register_speculative_method

from cpu_ops._runtime import settings
from cpu_ops._vllm_plugin import stock_build
from cpu_ops._vllm_plugin.layers import batch_invariance
from cpu_ops._vllm_plugin.runner import logits_processors

METHOD = "cpu_ops"

# With the last sampled token, that makes 16 rows for each request.
MOST_DRAFTS = 15
MOST_MODEL_DRAFTS = 8

# The configurations of vLLM's methods that we serve. A subclass, such as multi-module MTP, works differently.
NGRAM_METHODS = ("NgramSpeculatorConfig", "NgramGPUSpeculatorConfig")
_MODEL_METHODS = (
    "StandaloneARSpeculatorConfig",
    "EagleSpeculatorConfig",
    "Eagle3SpeculatorConfig",
    "MTPSpeculatorConfig",
)

# The options of --speculative-config that we do not serve, with the values that leave them unused. vLLM 0.34
# lacks one of them.
_UNUSED_OPTIONS = {
    "rejection_sample_method": "standard",
    "enable_adaptive_verification": False,
    "use_local_argmax_reduction": False,
    "prefill_context_kv_only": False,
    "draft_lm_head_quantization": None,
    "index_share_for_mtp_iteration": None,
}


class OurSpeculatorConfig(SpeculatorConfig):
    """`speculator_options["mode"]` is the value of CPU_OPS_SPECULATE."""

    speculator_class = "cpu_ops._vllm_plugin.speculation.speculators.AdaptiveSpeculator"
    supported_options = frozenset({"speculator_options"})

    @property
    def num_lookahead_tokens(self) -> int:
        """The slots that the scheduler keeps ready after each request's last token. The 4-bit copy writes to those."""
        return 0 if self.spec_config.speculator_options["mode"] == "ngram" else MOST_MODEL_DRAFTS


register_speculative_method(METHOD, OurSpeculatorConfig)


def our_mode(config: VllmConfig) -> str | None:
    """ "auto", "ngram" or "self". It is None with no speculation, and under --speculative-config."""
    spec = config.speculative_config
    return spec.speculator_options["mode"] if spec and spec.custom_method == METHOD else None


def method_of(spec: Any) -> str:
    return type(spec.speculator_config).__name__


def has_draft_checkpoint(config: VllmConfig) -> bool:
    return bool(config.speculative_config) and not (
        our_mode(config) or method_of(config.speculative_config) in NGRAM_METHODS
    )


def _first(conditions: dict[str, object]) -> str | None:
    return next((name for name, holds in conditions.items() if holds), None)


def _obstacle(config: VllmConfig) -> str | None:
    """What keeps our runner from verifying drafts, or from getting the bits that it gets without them."""
    model, parallel = config.model_config, config.parallel_config
    return batch_invariance.broken_by_config(config) or _first(
        {
            "a model that generates no text": model.runner_type == "pooling" or model.is_diffusion,
            "an encoder-decoder model": model.is_encoder_decoder,
            "recurrent layers": model.is_hybrid or model.is_attention_free,
            "custom logits processors": logits_processors.are_used(model),  # They may keep a state of their own.
            "pipeline parallelism": parallel.pipeline_parallel_size > 1,
            "data parallelism": parallel.data_parallel_size > 1,
            "KV connectors": config.kv_transfer_config,
            "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
            # These take one row of logits for each request.
            "watermarks": config.watermark_config,
            "trace replay": model.enable_trace_replay,
            "sampling masks": model.return_sampling_mask,
            "VLLM_COMPUTE_NANS_IN_LOGITS": envs.VLLM_COMPUTE_NANS_IN_LOGITS,
        }
    )


def obstacle_to_draft_models(config: VllmConfig) -> str | None:
    """A draft pass gives its model only tokens and plain positions."""
    model = config.model_config
    return _first(
        {
            "LoRA": config.lora_config,
            "images or audio": model.supports_multimodal_inputs or model.uses_mrope,
            "prompt embeddings": model.enable_prompt_embeds,
        }
    )


def what_we_lack(config: VllmConfig) -> str | None:
    """Describes a configuration's speculation if our runner cannot serve it."""
    spec = config.speculative_config
    if our_mode(config):
        return None
    if method_of(spec) not in (*NGRAM_METHODS, *_MODEL_METHODS):
        return f"speculative decoding by {spec.custom_method or spec.method}"
    cause = _obstacle(config) or _first({name: getattr(spec, name, x) != x for name, x in _UNUSED_OPTIONS.items()})
    if not cause and has_draft_checkpoint(config):
        has_own_ranks = spec.draft_tensor_parallel_size != config.parallel_config.tensor_parallel_size
        cause = obstacle_to_draft_models(config) or _first({"draft_tensor_parallel_size": has_own_ranks})
    return cause and f"speculative decoding with {cause}"


def update_config(config: VllmConfig) -> None:
    """Applies CPU_OPS_SPECULATE, unless --speculative-config overrides it."""
    mode = settings.speculate()
    if mode == "off" or config.speculative_config or not config.model_config:
        return
    obstacle = _obstacle(config) or next(iter(stock_build.features_of_triton_runner(config)), None)
    if mode == "self":
        obstacle = obstacle or obstacle_to_draft_models(config)
    if obstacle and mode != "auto":
        raise ValueError(f"cpu-ops cannot obey CPU_OPS_SPECULATE={mode} with {obstacle}")
    # Fully sharded LoRA runs on vLLM's kernels, where even the drafts of other requests could change a request's bits.
    if obstacle or (mode == "auto" and config.lora_config and config.lora_config.fully_sharded_loras):
        return
    config.speculative_config = SpeculativeConfig(
        method=METHOD,
        speculator_options={"mode": mode},
        num_speculative_tokens=MOST_DRAFTS,
        # Without such a table, the scheduler pads a prompt's last token with drafts, for the sake of CUDA graphs.
        num_speculative_tokens_per_batch_size=[(1, config.scheduler_config.max_num_seqs, MOST_DRAFTS)],
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )


def why_off(config: VllmConfig) -> str:
    """For the log of a configuration that has no speculation."""
    if settings.speculate() == "off":
        return "CPU_OPS_SPECULATE=off"
    return _obstacle(config) or "fully sharded LoRA"
