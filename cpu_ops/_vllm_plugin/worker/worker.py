"""vLLM's CPU worker, which here also places the threads, sizes the KV cache and shows packed weights as plain ones."""

import contextlib
import importlib
import multiprocessing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.utils.cpu_resource_utils import get_visible_memory_node
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.worker_base import CompilationTimes

from cpu_ops._runtime import threads
from cpu_ops._vllm_plugin import allocator, decisions, logger
from cpu_ops._vllm_plugin.checkpoints import AT_LOAD, is_quantized_by_us
from cpu_ops._vllm_plugin.patches import available_memory, engine_fork, orphans
from cpu_ops._vllm_plugin.refusal import Refusal
from cpu_ops._vllm_plugin.runner import compilation
from cpu_ops._vllm_plugin.runner.model_runner import ModelRunner
from cpu_ops._vllm_plugin.worker import connectors, memory, patching, placement, refusals
from cpu_ops._vllm_plugin.worker.plain_weights import unpacked


class Worker(CPUWorker):
    model_runner: ModelRunner  # type: ignore[assignment]  # vLLM declares its runner for GPUs.

    @refusals.in_one_sentence()
    def init_device(self) -> None:
        engine_fork.adopt_threads()
        if multiprocessing.current_process().name.startswith("VllmWorker"):
            orphans.end_with_parent()
        self._placement = placement.choose(self.parallel_config)
        if self._placement.threads:
            torch.set_num_threads(self._placement.threads)  # vLLM's `init_device` disables this function.
        compilation.set_up_inductor(self.compilation_config)
        patching.apply(self.vllm_config)
        if self.distributed_init_method.startswith("file://"):
            # torch leaves this file behind unless every rank ends in good order. The folder of sockets is removed.
            store = Path(envs.VLLM_RPC_BASE_PATH, Path(self.distributed_init_method).name)
            self.distributed_init_method = f"file://{store.absolute()}"
        super().init_device()

    @refusals.in_one_sentence()
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        # Bind before packing, so that the weights are spread over the NUMA nodes on which the threads will run.
        threads.bind(self._placement.cpus, explicit=self._placement.explicit)
        importlib.import_module("cpu_ops._vllm_plugin.checkpoints.gguf.loader")  # It registers itself.
        freeze_gc_heap()  # Loading collects garbage five times, and need not visit what is already there.
        super().load_model(load_dummy_weights=load_dummy_weights)
        spoken_for = self.cache_config.kv_cache_memory_bytes or 0
        self.model_runner.start_speculating(max(0, memory.available(self._memory_nodes()) - spoken_for))

    def _memory_nodes(self) -> list[int]:
        cpus = self._placement.cpus or threads.pool_cpus()
        return placement.memory_nodes(cpus, self.parallel_config.assigned_physical_gpu_ids)

    @refusals.in_one_sentence()
    def determine_available_memory(self) -> int:
        """Returns the size of the KV cache. vLLM's method also compiles the model, by warming it up."""
        cache, nodes = self.cache_config, self._memory_nodes()
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            # vLLM's default is a share of all memory, as if it were a GPU's, and fails if others use some of it.
            ranks = self.parallel_config.local_world_size * decisions.of(self.vllm_config)["local_replicas"]
            cache.kv_cache_memory_bytes = memory.default_kv_cache_bytes(nodes, len(get_visible_memory_node()), ranks)
            logger.info(
                "The KV cache may grow to %.1f GiB, half of this worker's free memory; --kv-cache-memory-bytes sets it",
                cache.kv_cache_memory_bytes / (1 << 30),
            )
        with available_memory.PATCH.applied(lambda: memory.available(nodes)):
            return super().determine_available_memory()

    @refusals.in_one_sentence()
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        connectors.guard_against_other_layouts(self.vllm_config)
        super().initialize_from_config(kv_cache_config)

    @refusals.in_one_sentence()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        with self.model_runner.warming_up():
            times = super().compile_or_warm_up_model()
            self.model_runner.try_a_step()
        allocator.release_free_memory()
        allocator.keep_activations_mapped()
        return times

    def save_sharded_state(self, path: str, pattern: str | None = None, max_size: int | None = None) -> None:
        with unpacked(self.get_model(), "save_sharded_state"):
            super().save_sharded_state(path, pattern, max_size)

    def save_tensorized_model(self, tensorizer_config: Any) -> None:
        with unpacked(self.get_model(), "save_tensorized_model"):
            super().save_tensorized_model(tensorizer_config)

    def compute_weight_checksums(self) -> dict[str, str]:
        with unpacked(self.get_model(), "compute_weight_checksums"):
            return super().compute_weight_checksums()

    def reset_weights(self) -> None:
        with unpacked(self.get_model(), "reset_weights", repack=True):
            super().reset_weights()

    def reload_weights(
        self,
        weights_iterator: Iterable[tuple[str, Tensor]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        """By default vLLM makes new parameters for one layer at a time. Its two other ways write to the old ones."""
        if is_quantized_by_us(self.vllm_config):
            raise Refusal(f"cpu-ops does not serve reload_weights for GGUF or {', '.join(AT_LOAD)}; start a new engine")
        with contextlib.ExitStack() as stack:
            if not is_checkpoint_format or envs.VLLM_RELOAD_MODE == "direct":
                action = "VLLM_RELOAD_MODE=direct" if is_checkpoint_format else "is_checkpoint_format=False"
                stack.enter_context(unpacked(self.get_model(), f"reload_weights with {action}", repack=True))
                stack.enter_context(torch.no_grad())  # vLLM also copies into parameters that require gradients.
            super().reload_weights(weights_iterator, weights_path, is_checkpoint_format)
        self.model_runner.take_new_weights()
