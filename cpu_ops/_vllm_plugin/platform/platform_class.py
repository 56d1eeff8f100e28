"""The platform: vLLM's CPU platform, with our worker and kernels in place of those of its CPU build.

vLLM imports this while it is itself half imported, so the methods import what they need.
"""

from typing import TYPE_CHECKING, Any

import psutil
from vllm.platforms.cpu import CpuPlatform

from cpu_ops._vllm_plugin import logger
from cpu_ops._vllm_plugin.patches import engine_fork, missing_ops, runner_features
from cpu_ops._vllm_plugin.platform import activation, garbage, log
from cpu_ops._vllm_plugin.refusal import not_served

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig


class CpuOpsPlatform(CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Lets Dynamo trace into our attention layers, whose ops are then nodes of the graph."""
        return False

    @classmethod
    def import_kernels(cls) -> None:
        """Those of vLLM's own CPU build stay unloaded, even if that is the installed vLLM."""
        missing_ops.apply()

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """vLLM calls this with the parser of its command line, and again without one before it reads the model."""
        from cpu_ops._vllm_plugin.platform import defaults, folders

        defaults.update_environment()
        folders.update_environment()
        if parser is None:
            log.announce(activation.this_host())
            return
        garbage.resume()
        log.shorten_refusals()
        if parser.prog == "vllm serve":
            engine_fork.allow()

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from cpu_ops._vllm_plugin.platform import defaults, unserved

        runner_features.PATCH.apply()  # A program may build a configuration before vLLM loads plugins.
        if vllm_config.model_config:
            unserved.refuse(vllm_config)
        defaults.update_config(vllm_config)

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
        return "cpu_ops._vllm_plugin.worker.communicator.Communicator"

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from cpu_ops._vllm_plugin.layers.attention.backend import LatentAttentionBackend, PagedAttentionBackend

        layer = attn_selector_config
        backend: Any = LatentAttentionBackend if layer.use_mla else PagedAttentionBackend
        if missing := backend.validate_configuration(device_capability=None, **layer._asdict()):
            blocks = f" and blocks of {layer.block_size}" if layer.block_size else ""
            raise not_served(f"an attention layer with heads of {layer.head_size}{blocks} ({', '.join(missing)})")
        if selected_backend and selected_backend.name != "CUSTOM":
            logger.warning("Cannot use %s backend: cpu-ops runs its own attention", selected_backend.name)
        return f"{backend.__module__}.{backend.__name__}"
