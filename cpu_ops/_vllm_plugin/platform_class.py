"""The platform: vLLM's CPU platform, with our kernels in place of those of its CPU build."""

import os
from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from cpu_ops._cache_key import cache_key
from cpu_ops._vllm_plugin import activation, stock_ops

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_QUANTIZATIONS = (
    None,
    "compressed-tensors",
    "fp8",
    "gptq",
    "auto_gptq",
    "gptq_marlin",
    "awq",
    "auto_awq",
    "awq_marlin",
)


class _StockRules(CpuPlatform):
    """vLLM's rules for any CPU. Those for x86 ask for Triton, and those for ARM switch on kernels of its CPU build."""

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER


def _refuse(features: dict[str, object]) -> None:
    """Takes what we cannot serve, each with whether it is asked for."""
    for feature, needed in features.items():
        if needed:
            raise ValueError(f"cpu-ops does not serve {feature}; use vLLM's own CPU build, with CPU_OPS_VLLM=off")


class CpuOpsPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        # vLLM's own build goes first: loading it after one of its ops is defined aborts the process.
        if activation.this_host().has_stock_cpu_build:
            super().import_kernels()
        stock_ops.define_missing()

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        config = attn_selector_config
        _refuse(
            {
                "multi-head latent attention": config.use_mla,
                "sparse attention": config.use_sparse,
                "bidirectional attention over multimodal tokens": config.use_mm_prefix,
                "encoder attention or cross-attention": config.attn_type != "decoder",
            }
        )
        return "cpu_ops._vllm_plugin.attention.Backend"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        parallel = vllm_config.parallel_config
        _refuse({"KV connectors": vllm_config.kv_transfer_config is not None})
        if model := vllm_config.model_config:
            _refuse(
                {
                    f"checkpoints quantised with {model.quantization}": model.quantization not in _QUANTIZATIONS,
                    "mixtures of experts": model.is_moe,
                    "state-space layers": model.has_inner_state or model.is_hybrid,
                    "multi-axis rotary positions": model.uses_mrope,
                }
            )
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

        # vLLM's custom ops are kernels of its own builds. Their plain forms are what Inductor fuses.
        compilation = vllm_config.compilation_config
        compilation.custom_ops = ["none", *(op for op in compilation.custom_ops if op not in ("all", "none"))]
        if isinstance(vllm_config.additional_config, dict):
            vllm_config.additional_config["cpu_ops"] = cache_key()
