"""The platform: vLLM's CPU platform, with our worker and kernels in place of those of its CPU build."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import psutil
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from cpu_ops._cache_key import cache_key
from cpu_ops._vllm_plugin import (
    activation,
    connectors,
    engine_process,
    log,
    logger,
    patches,
    refusals,
    stock_build,
    stock_ops,
    structured_output,
)
from cpu_ops._vllm_plugin.attention import images, latent_config
from cpu_ops._vllm_plugin.layers import batch_invariance, plain_weights
from cpu_ops._vllm_plugin.quantization import methods
from cpu_ops._vllm_plugin.recurrent import config as recurrent_config

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_STOCK_BACKENDS = ("CPU_ATTN", "CPU_MLA")


class _GenericCpuPlatform(CpuPlatform):
    """Gives vLLM's defaults for any CPU. On x86 it would demand Triton, and on ARM switch on ops of its CPU build."""

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER


class CpuOpsPlatform(CpuPlatform):
    # vLLM asks which runner to use without passing its configuration, so `choose_runner` stores the answer here.
    _uses_triton_runner = False

    @classmethod
    def choose_runner(cls, vllm_config: "VllmConfig") -> None:
        model, spec = vllm_config.model_config, vllm_config.speculative_config
        if spec and model is spec.draft_model_config and model is not spec.target_model_config:
            return  # A draft model has a configuration of its own, but runs in its target's runner.
        cls._uses_triton_runner = bool(stock_build.features_of_triton_runner(vllm_config))

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return not cls._uses_triton_runner

    @classmethod
    def import_kernels(cls) -> None:
        # Load vLLM's own build first: loading it after one of its ops has been defined aborts the process.
        if stock_build.is_installed():
            super().import_kernels()
        stock_ops.define_missing()

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """vLLM calls this with the parser of its command line, and again without one before it reads the model."""
        if parser is not None:
            refusals.shorten_in_cli()
            return
        log.announce(activation.this_host())
        # Unless this is set, SIGTERM gives the engine no time to exit. vLLM then kills it, and warns of a leak.
        os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", "30")

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        """For the line "Model loading took". vLLM's figure is the whole machine's, so other programs move it."""
        usage = psutil.Process().memory_info()
        # On Linux, `shared` counts the mapped files, such as the checkpoint.
        return usage.rss - getattr(usage, "shared", 0)

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "cpu_ops._vllm_plugin.layers.lora.PunicaWrapper"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "cpu_ops._vllm_plugin.communicator.Communicator"

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        """Chooses for one layer: our back end if it supports the layer, and otherwise that of vLLM's CPU build."""
        from vllm.utils.import_utils import resolve_obj_by_qualname

        def objections(path: str, layer: Any) -> str:
            backend = resolve_obj_by_qualname(path)
            return ", ".join(backend.validate_configuration(device_capability=None, **layer._asdict()))

        layer = attn_selector_config
        ours = f"cpu_ops._vllm_plugin.attention.backend.{'Latent' if layer.use_mla else 'Paged'}AttentionBackend"
        is_stock_wanted = selected_backend and selected_backend.name in _STOCK_BACKENDS and stock_build.is_installed()
        # The Triton runner builds a draft's metadata ahead of its use, and our layers hold only one step's at a time.
        must_borrow = cls._uses_triton_runner or is_stock_wanted
        missing = objections(ours, layer)
        if not missing and not must_borrow:
            if selected_backend and selected_backend.name != "CUSTOM":
                logger.warning("Cannot use %s backend: cpu-ops runs its own attention", selected_backend.name)
            return ours

        description = f"an attention layer with heads of {layer.head_size}"
        description += f" and blocks of {layer.block_size}" if layer.block_size else ""
        stock = super().get_attn_backend_cls(selected_backend, layer, num_heads)
        batch_invariance.note_borrowed_layer("attention that is borrowed from vLLM's own CPU build")
        # That build is asked only about layers that we cannot serve either. It has sinks, but does not declare them.
        if missing and not layer.use_mla and objections(stock, layer._replace(has_sink=False)):
            raise ValueError(f"cpu-ops does not serve {description} ({missing}), and nor does vLLM's own CPU build")
        if not must_borrow:
            stock_build.require(f"{description} ({missing})")
        return stock

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from cpu_ops._vllm_plugin.speculation import config as speculation

        patches.load("runner_features").apply()  # A program may build a configuration before vLLM loads plugins.
        stock_build.check_config(vllm_config)
        connectors.check_config(vllm_config)
        recurrent_config.update_config(vllm_config)
        latent_config.update_config(vllm_config)
        methods.check_config(vllm_config.model_config)
        plain_weights.check_config(vllm_config)
        batch_invariance.check_config(vllm_config)
        structured_output.check_config(vllm_config)
        images.update_config(vllm_config)
        cls.choose_runner(vllm_config)
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "cpu_ops._vllm_plugin.worker.Worker"
        _apply_stock_defaults(vllm_config)
        _fit_context_to_default_cache(vllm_config)
        speculation.update_config(vllm_config)

        # vLLM's custom ops are kernels of its own builds. With them off, layers run torch code that Inductor can fuse.
        compilation = vllm_config.compilation_config
        compilation.custom_ops = ["none", *(op for op in compilation.custom_ops if op not in ("all", "none"))]
        # `additional_config` is part of the key under which vLLM saves a compiled graph.
        if isinstance(vllm_config.additional_config, dict):
            vllm_config.additional_config["cpu_ops"] = cache_key()
            # vLLM later tells each data-parallel rank of a dense model that it is alone, so keep the real number.
            if (replicas := vllm_config.parallel_config.data_parallel_size_local) > 1:
                vllm_config.additional_config["cpu_ops_local_replicas"] = replicas


def ranks_on_this_host(config: "VllmConfig") -> int:
    parallel, extra = config.parallel_config, config.additional_config
    replicas = extra.get("cpu_ops_local_replicas", 1) if isinstance(extra, dict) else parallel.data_parallel_size_local
    return parallel.local_world_size * max(1, replicas)


@contextlib.contextmanager
def _hiding_what_we_run_better(config: "VllmConfig") -> Iterator[None]:
    """vLLM's defaults restrict latent attention, and turn compiling off for LoRA, for the sake of its own kernels."""
    backend, lora = config.attention_config.backend, config.lora_config
    is_stock_wanted = backend and backend.name in _STOCK_BACKENDS and stock_build.is_installed()
    borrows = is_stock_wanted or stock_build.features_of_triton_runner(config) or connectors.obstacle(config)
    if lora and not lora.fully_sharded_loras and not stock_build.features_of_triton_runner(config):
        config.lora_config = None
    try:
        with latent_config.hidden(None if borrows else config.model_config):
            yield
    finally:
        config.lora_config = lora


def _apply_stock_defaults(config: "VllmConfig") -> None:
    """Applies vLLM's defaults for a CPU, except that a lone worker stays in the engine's process.

    vLLM would move it to a process of its own with OpenMP preloaded, and give a core to the engine that waits for it.
    Our worker binds its threads itself, so it needs neither.
    """
    parallel = config.parallel_config
    executor, preload = parallel.distributed_executor_backend, os.environ.get("LD_PRELOAD")
    with _hiding_what_we_run_better(config):
        _GenericCpuPlatform.check_and_update_config(config)
    if executor == "uni" and parallel.data_parallel_size == 1:
        parallel.distributed_executor_backend = executor
        os.environ.pop("LD_PRELOAD", None)
        os.environ.update({} if preload is None else {"LD_PRELOAD": preload})
        engine_process.prefer_fork()


def _fit_context_to_default_cache(config: "VllmConfig") -> None:
    """If the user sized neither the context nor the KV cache, acts as `--max-model-len auto`, which vLLM spells -1."""
    model, cache = config.model_config, config.cache_config
    is_sized = cache.kv_cache_memory_bytes is not None or cache.gpu_memory_utilization is not None
    if model and model.original_max_model_len is None and not is_sized:
        model.original_max_model_len = -1
