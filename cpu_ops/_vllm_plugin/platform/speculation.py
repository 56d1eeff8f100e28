"""Turns CPU_OPS_SPECULATE into a configuration of vLLM's, and refuses a --speculative-config that we cannot serve."""

from vllm.config import SpeculativeConfig, VllmConfig

from cpu_ops._runtime import settings
from cpu_ops._vllm_plugin.layers.recurrent import has_state
from cpu_ops._vllm_plugin.platform.compatibility import DRAFT_MODEL, SELF_COPY, SPECULATION, obstacle, require
from cpu_ops._vllm_plugin.refusal import not_served
from cpu_ops._vllm_plugin.speculation import config as methods
from cpu_ops._vllm_plugin.speculation import heads

# The options of --speculative-config that we do not serve, with the values that leave them unused.
_UNUSED_OPTIONS = {
    "rejection_sample_method": "standard",
    "enable_adaptive_verification": False,
    "use_local_argmax_reduction": False,
    "prefill_context_kv_only": False,
    "prefill_skip_draft_verification": False,
    "draft_lm_head_quantization": None,
    "draft_temperature_scale": None,
    "index_share_for_mtp_iteration": None,
}


def update_config(config: VllmConfig) -> None:
    mode = settings.speculate()
    if config.speculative_config:
        if not methods.our_mode(config):
            _check(config, config.speculative_config)
        return
    if mode == "off" or (mode == "auto" and obstacle(SPECULATION, config)):
        return
    require(SPECULATION, config, f"CPU_OPS_SPECULATE={mode}")
    if mode == "self":
        require(SELF_COPY, config, "CPU_OPS_SPECULATE=self")
    takes_head = mode == "auto" and not obstacle(DRAFT_MODEL, config) and heads.has_one(config)
    config.speculative_config = SpeculativeConfig(
        method=methods.METHOD_WITH_HEAD if takes_head else methods.METHOD,
        speculator_options={"mode": mode},
        num_speculative_tokens=methods.MOST_DRAFTS,
        # Without such a table, the scheduler pads a prompt's last token with drafts, for the sake of CUDA graphs.
        num_speculative_tokens_per_batch_size=[(1, config.scheduler_config.max_num_seqs, methods.MOST_DRAFTS)],
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )


def _check(config: VllmConfig, spec: SpeculativeConfig) -> None:
    if methods.method_of(spec) not in (*methods.NGRAM_METHODS, *methods.MODEL_METHODS):
        raise not_served(f"speculative decoding by {spec.custom_method or spec.method}")
    require(SPECULATION, config, "--speculative-config")
    for name, unused in _UNUSED_OPTIONS.items():
        if getattr(spec, name) != unused:
            raise not_served(f"speculative decoding with {name}")
    if methods.has_draft_checkpoint(config):
        require(DRAFT_MODEL, config, "--speculative-config")
        if not spec.uses_target_hidden_states and has_state(spec.draft_model_config):
            raise not_served("a draft model with recurrent layers")
        if spec.draft_tensor_parallel_size != config.parallel_config.tensor_parallel_size:
            raise not_served("speculative decoding with draft_tensor_parallel_size")
