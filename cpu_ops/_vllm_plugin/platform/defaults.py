"""Our changes to the configuration that the user has given, and to the environment."""

import os

from vllm import envs
from vllm.config import ModelConfig, VllmConfig

from cpu_ops._cache_key import cache_key
from cpu_ops._vllm_plugin import decisions, logger
from cpu_ops._vllm_plugin.patches import cpu_defaults, engine_fork, expanded_latents
from cpu_ops._vllm_plugin.platform import speculation
from cpu_ops._vllm_plugin.platform.compatibility import BURSTS, LATENT_CACHE, REPLAY, SELF_COPY, SPECULATION, obstacle


def update_environment() -> None:
    # Unless this is set, SIGTERM gives the engine no time to exit. vLLM then kills it, and warns of a leak.
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", "30")
    # For some architectures vLLM turns these CUDA graphs on, and compiling off, on any platform.
    os.environ.setdefault("VLLM_USE_BREAKABLE_CUDAGRAPH", "0")
    # vLLM would choose to reload straight into the old parameters, which packing has emptied.
    if envs.VLLM_RELOAD_MODE == "auto":
        os.environ["VLLM_RELOAD_MODE"] = "layerwise"


def update_config(config: VllmConfig) -> None:
    """vLLM calls this again for each copy that it makes, such as a draft model's, and in the engine's process."""
    config.cache_config.mamba_ssm_cache_dtype = "float32"
    if config.parallel_config.worker_cls == "auto":
        config.parallel_config.worker_cls = "cpu_ops._vllm_plugin.worker.worker.Worker"
    # vLLM's custom ops are kernels of its own builds. With them off, layers run torch code that Inductor can fuse.
    compilation = config.compilation_config
    compilation.custom_ops = ["none", *(op for op in compilation.custom_ops if op not in ("all", "none"))]
    cpu_defaults.apply_to(config)
    if config.parallel_config.distributed_executor_backend == "uni":
        engine_fork.prefer()
    if config.model_config:
        _choose_latent_form(config)
        _keep_images_whole(config)
        _fit_context_to_default_cache(config)
        if "cpu_ops" not in decisions.graph_keys(config):
            _decide(config)


def _decide(config: VllmConfig) -> None:
    speculation.update_config(config)
    decided = decisions.Decisions(
        local_replicas=max(1, config.parallel_config.data_parallel_size_local),
        against_replay=obstacle(REPLAY, config),
        against_bursts=obstacle(BURSTS, config),
        against_speculation=obstacle(SPECULATION, config),
        against_self_copy=obstacle(SELF_COPY, config),
    )
    # The user may give the same dict to another engine.
    config.additional_config = decisions.graph_keys(config) | {"cpu_ops": decided, "cpu_ops_code": cache_key()}


def _choose_latent_form(config: VllmConfig) -> None:
    spec = config.speculative_config
    models: list[ModelConfig] = [config.model_config, *([spec.draft_model_config] if spec else [])]
    for model in models:
        if model and model.use_mla and (cause := obstacle(LATENT_CACHE, config)):
            logger.info("With %s, latent attention is expanded, and its KV cache is several times larger", cause)
            expanded_latents.apply_to(model)


def _keep_images_whole(config: VllmConfig) -> None:
    """Where the tokens of an image see each other, makes vLLM give us every image, and each in one step."""
    model, scheduler = config.model_config, config.scheduler_config
    if not (model.is_mm_prefix_lm and scheduler.is_multimodal_model):
        return
    from vllm.multimodal import MULTIMODAL_REGISTRY

    scheduler.disable_chunked_mm_input = True
    # Without this, vLLM does not report an image that is longer than the window, which would then be causal.
    model.hf_text_config.mm_prefix_clamp_sliding_window = True

    # vLLM does not start unless a step can hold the largest image or video that a request may bring.
    info = MULTIMODAL_REGISTRY.get_processing_info(model)
    allowed = {modality: 1 for modality, limit in info.allowed_mm_limits.items() if limit > 0}
    sizes = info.get_mm_max_tokens_per_item(seq_len=model.max_model_len, mm_counts=allowed)
    # Gemma 3 does not answer that question, but all its images have one size.
    sizes = sizes or {"image": getattr(model.hf_config, "mm_tokens_per_image", 0)}
    largest = max((sizes.get(modality, 0) for modality in allowed), default=0)
    if largest > scheduler.max_num_batched_tokens:
        logger.warning(
            "Raising --max-num-batched-tokens from %d to %d, since this model must see each image or video in one "
            "step. To keep it, turn off the largest kind of input with --limit-mm-per-prompt.",
            scheduler.max_num_batched_tokens,
            largest,
        )
        scheduler.max_num_batched_tokens = largest


def _fit_context_to_default_cache(config: VllmConfig) -> None:
    """If the user sized neither the context nor the KV cache, acts as `--max-model-len auto`, which vLLM spells -1."""
    model, cache = config.model_config, config.cache_config
    is_sized = cache.kv_cache_memory_bytes is not None or cache.gpu_memory_utilization is not None
    if model.original_max_model_len is None and not is_sized:
        model.original_max_model_len = -1
