"""The one table of what cannot go with what. A test checks the copy in docs/vllm.md against it.

A feature that is on by default is turned off, and the log says why. One that the user has asked for is refused.
"""

from collections.abc import Callable
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

from cpu_ops import _providers
from cpu_ops._ops.attention import MAX_HEAD_SIZE
from cpu_ops._vllm_plugin import dtype_of
from cpu_ops._vllm_plugin.checkpoints import is_quantized_by_us
from cpu_ops._vllm_plugin.layers.recurrent import has_state
from cpu_ops._vllm_plugin.refusal import not_obeyed
from cpu_ops._vllm_plugin.runner import logits_processors

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Feature(Enum):
    REPLAY = "replay"
    BURSTS = "bursts"
    SPECULATION = "speculation"
    DRAFT_MODEL = "drafting with a model"
    SELF_COPY = "the 4-bit copy"
    BATCH_INVARIANCE = "batch invariance"
    LATENT_CACHE = "the latent cache"
    KV_CONNECTOR = "KV connectors"
    HEAD_DTYPE = "a head in another dtype"


REPLAY, BURSTS, SPECULATION, DRAFT_MODEL, SELF_COPY, BATCH_INVARIANCE, LATENT_CACHE, KV_CONNECTOR, HEAD_DTYPE = Feature


class Row(NamedTuple):
    name: str
    rules_out: list[Feature]
    holds: Callable[["VllmConfig"], object]


def _has_another_provider(config: "VllmConfig") -> bool:
    return _providers.for_packing(dtype_of(config.model_config)) != _providers.NATIVE


def _adds_up_in_any_order(config: "VllmConfig") -> bool:
    """Across machines gloo adds the ranks up. Only the sum of two values is the same in either order."""
    parallel = config.parallel_config
    return parallel.tensor_parallel_size > 2 and (
        parallel.tensor_parallel_size > parallel.local_world_size or parallel.use_ray
    )


def _has_unusual_latent(config: "VllmConfig") -> bool:
    model = config.model_config
    return model.get_head_size() > MAX_HEAD_SIZE or not getattr(model.hf_text_config, "qk_rope_head_dim", 0)


def _compiles_for_each_batch(config: "VllmConfig") -> bool:
    from vllm.config import CompilationMode

    return config.compilation_config.mode == CompilationMode.STOCK_TORCH_COMPILE


def _counts_nans(config: "VllmConfig") -> bool:
    from vllm import envs

    return envs.VLLM_COMPUTE_NANS_IN_LOGITS


def _logs_each_step(config: "VllmConfig") -> bool:
    return config.observability_config.enable_logging_iteration_details


def _shards_lora(config: "VllmConfig") -> bool:
    return bool(config.lora_config and config.lora_config.fully_sharded_loras)


TABLE = [
    # A row's bits depend on its batch, so drafts would change the output.
    Row("another CPU_OPS_PROVIDER", [SPECULATION, BATCH_INVARIANCE], _has_another_provider),
    Row("more than 2 tensor parallel ranks across machines", [SPECULATION, BATCH_INVARIANCE], _adds_up_in_any_order),
    Row("fully sharded LoRA", [REPLAY, SPECULATION, BATCH_INVARIANCE], _shards_lora),
    # Ranks exchange tensors in Python. The replicas of a dense model exchange none.
    Row("pipeline parallelism", [REPLAY, SPECULATION], lambda c: c.parallel_config.pipeline_parallel_size > 1),
    Row("data parallelism", [SPECULATION], lambda c: c.parallel_config.data_parallel_size > 1),
    Row(
        "data-parallel experts", [REPLAY], lambda c: c.parallel_config.data_parallel_size > 1 and c.model_config.is_moe
    ),
    Row("the compilation mode STOCK_TORCH_COMPILE", [REPLAY], _compiles_for_each_batch),
    # There is nothing to draft, or the drafts would need more than tokens.
    Row("a pooling model", [BURSTS, SPECULATION], lambda c: c.model_config.runner_type == "pooling"),
    Row("an encoder-decoder model", [SPECULATION], lambda c: c.model_config.is_encoder_decoder),
    Row("custom logits processors", [SPECULATION], lambda c: logits_processors.are_used(c.model_config)),
    Row("KV connectors", [BURSTS, SPECULATION], lambda c: c.kv_transfer_config),
    # These take one row of logits for each request.
    Row("--kv-sharing-fast-prefill", [SPECULATION], lambda c: c.cache_config.kv_sharing_fast_prefill),
    Row("watermarks", [SPECULATION], lambda c: c.watermark_config),
    Row("trace replay", [SPECULATION], lambda c: c.model_config.enable_trace_replay),
    Row("sampling masks", [BURSTS, SPECULATION], lambda c: c.model_config.return_sampling_mask),
    Row("VLLM_COMPUTE_NANS_IN_LOGITS", [BURSTS, SPECULATION], _counts_nans),
    # These need the scheduler to see each step.
    Row("encoder cache connectors", [BURSTS], lambda c: c.ec_transfer_config),
    Row("--scheduler-cls", [BURSTS], lambda c: c.scheduler_config.scheduler_cls),
    Row("--enable-mfu-metrics", [BURSTS], lambda c: c.observability_config.enable_mfu_metrics),
    Row("--enable-logging-iteration-details", [BURSTS], _logs_each_step),
    # A draft pass gives its model only tokens. An adapter may also change kv_b_proj, which the latent form has taken
    # apart.
    Row("LoRA", [DRAFT_MODEL, SELF_COPY, LATENT_CACHE], lambda c: c.lora_config),
    Row("prompt embeddings", [DRAFT_MODEL, SELF_COPY], lambda c: c.model_config.enable_prompt_embeds),
    # The copy shares the target's caches, and its passes would overwrite a state.
    Row("recurrent layers", [SELF_COPY, KV_CONNECTOR], lambda c: has_state(c.model_config)),
    # Our ops have no such form.
    Row("a float8 cache", [LATENT_CACHE], lambda c: c.cache_config.cache_dtype.startswith("fp8")),
    Row(f"a latent with no rotary part or over {MAX_HEAD_SIZE} elements", [LATENT_CACHE], _has_unusual_latent),
    # For such logits vLLM reads the head's weight itself.
    Row("GGUF, cpu_int12, cpu_int8 or cpu_int4", [HEAD_DTYPE], is_quantized_by_us),
]


def obstacle(feature: Feature, config: "VllmConfig") -> str | None:
    """The first thing in a configuration that rules the feature out."""
    return next((row.name for row in TABLE if feature in row.rules_out and row.holds(config)), None)


def require(feature: Feature, config: "VllmConfig", setting: str) -> None:
    """`setting` is what has asked for the feature."""
    if cause := obstacle(feature, config):
        raise not_obeyed(setting, cause)
