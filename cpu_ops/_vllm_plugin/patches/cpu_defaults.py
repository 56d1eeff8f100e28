"""Takes vLLM's defaults for a CPU, without those that it has only for the sake of its own kernels.

On x86 it would demand Triton, and on ARM switch on ops of its CPU build. It would turn compiling off for LoRA, and
chunked prefill and prefix caching off for latent attention. It would also move a lone worker to a process of its own,
with OpenMP preloaded, and give a core to the engine that waits for it. Our worker binds its threads itself.
Way out: CpuPlatform sets those in methods of their own, which a subclass can override.
"""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from cpu_ops._vllm_plugin import follows
from cpu_ops._vllm_plugin.patches.mechanism import Patch, with_value

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def _no_known_architecture(stock: Callable[[], object]) -> Callable[[], object]:
    from vllm.platforms import CpuArchEnum

    return lambda: CpuArchEnum.OTHER


PATCH = Patch(
    {
        "vllm.platforms.cpu:CpuPlatform.get_cpu_architecture": _no_known_architecture,
        "vllm.config:ModelConfig.use_mla": with_value(False),
    }
)


@follows("vllm.platforms.cpu:CpuPlatform.check_and_update_config")
def apply_to(config: "VllmConfig") -> None:
    from vllm.platforms.cpu import CpuPlatform

    parallel, lora, preload = config.parallel_config, config.lora_config, os.environ.get("LD_PRELOAD")
    is_lone_worker = parallel.distributed_executor_backend == "uni" and parallel.data_parallel_size == 1
    if lora and not lora.fully_sharded_loras:
        config.lora_config = None
    with PATCH.applied():
        CpuPlatform.check_and_update_config(config)
    config.lora_config = lora
    if is_lone_worker:
        parallel.distributed_executor_backend = "uni"
        os.environ.pop("LD_PRELOAD", None)
        os.environ.update({} if preload is None else {"LD_PRELOAD": preload})
