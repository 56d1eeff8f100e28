"""The platform: vLLM's CPU platform, with our kernels in place of those of its CPU build."""

import os
from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from cpu_ops._cache_key import cache_key
from cpu_ops._vllm_plugin import stock_build, stock_ops

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class _StockRules(CpuPlatform):
    """vLLM's rules for any CPU. Those for x86 ask for Triton, and those for ARM switch on kernels of its CPU build."""

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER


class CpuOpsPlatform(CpuPlatform):
    # vLLM asks the platform these questions without its configuration.
    loan = stock_build.Loan()

    @classmethod
    def import_kernels(cls) -> None:
        # vLLM's own build goes first: loading it after one of its ops is defined aborts the process.
        if stock_build.is_installed():
            super().import_kernels()
        stock_ops.define_missing()

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return not cls.loan.runner

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return cls.loan.attention

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if cls.loan.attention or attn_selector_config.use_sparse:
            return super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
        return "cpu_ops._vllm_plugin.attention.Backend"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        parallel = vllm_config.parallel_config
        cls.loan = stock_build.loan_for(vllm_config)
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "cpu_ops._vllm_plugin.worker.Worker"

        executor, preload = parallel.distributed_executor_backend, os.environ.get("LD_PRELOAD")
        _StockRules.check_and_update_config(vllm_config)
        if executor == "uni" and parallel.data_parallel_size == 1:
            # Stock vLLM moves a lone worker to a process of its own, and gives a core to the engine that waits for
            # it. Ours stays in the engine's process and binds its threads itself, so it needs nothing preloaded.
            parallel.distributed_executor_backend = executor
            os.environ.pop("LD_PRELOAD", None)
            os.environ.update({} if preload is None else {"LD_PRELOAD": preload})

        # If we are to size the cache, a context that is longer than it holds is cut, as by `--max-model-len auto`.
        model, cache = vllm_config.model_config, vllm_config.cache_config
        sized = cache.kv_cache_memory_bytes is not None or cache.gpu_memory_utilization is not None
        if model and model.original_max_model_len is None and not sized:
            model.original_max_model_len = -1

        # vLLM's custom ops are kernels of its own builds. Their plain forms are what Inductor fuses.
        compilation = vllm_config.compilation_config
        compilation.custom_ops = ["none", *(op for op in compilation.custom_ops if op not in ("all", "none"))]
        if isinstance(vllm_config.additional_config, dict):
            vllm_config.additional_config["cpu_ops"] = cache_key()
