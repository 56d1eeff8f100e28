"""vLLM's CPU worker, which here also sets up our runner, places the threads and sizes the KV cache."""

from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.utils.cpu_resource_utils import get_visible_memory_node
from vllm.v1.worker.cpu_worker import CPUWorker

from cpu_ops._runtime import threads
from cpu_ops._vllm_plugin import (
    allocator,
    connectors,
    engine_process,
    gguf,
    log,
    logger,
    memory,
    patches,
    placement,
    refusals,
)
from cpu_ops._vllm_plugin.attention import impl
from cpu_ops._vllm_plugin.layers import plain_weights
from cpu_ops._vllm_plugin.patches import available_memory
from cpu_ops._vllm_plugin.platform_class import CpuOpsPlatform, ranks_on_this_host
from cpu_ops._vllm_plugin.runner.model_runner import ModelRunner, TritonModelRunner
from inductor_lowerings import _toolchain
from inductor_lowerings._backend import with_our_pass


class Worker(plain_weights.WorkerOverrides, CPUWorker):
    @refusals.shortened_in_child_process()
    def init_device(self) -> None:
        CpuOpsPlatform.choose_runner(self.vllm_config)  # The configuration may have been checked in another process.
        engine_process.adopt_threads()
        self._placement = placement.choose(self.parallel_config)
        if self._placement.threads:
            torch.set_num_threads(self._placement.threads)  # vLLM's `init_device` disables this function.
        # Inductor's `cpp_wrapper` stays off: for SmolLM2-360M it saves 0.6 ms a step, and adds 67 s of compiling.
        options = self.compilation_config.inductor_compile_config
        options.update(with_our_pass(options))
        options.setdefault("compile_threads", 4)  # vLLM would build Inductor's few C++ kernels one after another.
        _toolchain.prepare()
        patches.apply(patches.IN_EVERY_WORKER)
        if name := patches.FOR_MODEL_TYPE.get(self.model_config.hf_config.model_type):
            patches.load(name).apply()
        super().init_device()
        # vLLM has no hook for the runner's class, and has just built its own. That one holds no model yet.
        runner = ModelRunner if CpuOpsPlatform.uses_standalone_cpu_model_runner() else TritonModelRunner
        self.model_runner = runner(self.vllm_config, self.device)

    @refusals.shortened_in_child_process()
    def load_model(self, **options: Any) -> None:
        # Bind before packing, so that the weights are spread over the NUMA nodes on which the threads will run.
        threads.bind(self._placement.cpus, explicit=self._placement.explicit)
        if self.load_config.load_format == gguf.LOAD_FORMAT:
            from cpu_ops._vllm_plugin.gguf.loader import Loader

            register_model_loader(gguf.LOAD_FORMAT)(Loader)
        with refusals.of_missing_kernels(self.model_config):
            super().load_model(**options)
        log.summarise_model(self.model_runner.layer_counts, self.model_config.dtype)
        spoken_for = self.cache_config.kv_cache_memory_bytes or 0
        self.model_runner.start_speculating(max(0, memory.available(self._memory_nodes()) - spoken_for))

    def _memory_nodes(self) -> list[int]:
        cpus = self._placement.cpus or threads.pool_cpus()
        return placement.memory_nodes(cpus, self.parallel_config.assigned_physical_gpu_ids)

    @refusals.shortened_in_child_process()
    def determine_available_memory(self) -> int:
        """Returns the size of the KV cache. vLLM's method also compiles the model, by warming it up."""
        cache, nodes = self.cache_config, self._memory_nodes()
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            # vLLM's default is a share of all memory, as if it were a GPU's, and fails if others use some of it.
            size = memory.default_kv_cache_bytes(
                nodes, len(get_visible_memory_node()), ranks_on_this_host(self.vllm_config)
            )
            cache.kv_cache_memory_bytes = size
            logger.info(
                "The KV cache may grow to %.1f GiB, half of this worker's free memory; --kv-cache-memory-bytes sets it",
                size / (1 << 30),
            )
        with (
            available_memory.PATCH.applied(lambda: memory.available(nodes)),
            refusals.of_missing_kernels(self.model_config),
        ):
            return super().determine_available_memory()

    @refusals.shortened_in_child_process()
    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        if impl.our_layers(self.vllm_config):
            connectors.guard_against_other_layouts(self.vllm_config)
        super().initialize_from_config(*args, **kwargs)

    @refusals.shortened_in_child_process()
    def compile_or_warm_up_model(self) -> Any:
        with refusals.of_missing_kernels(self.model_config), self.model_runner.warm_up_mode():
            times = super().compile_or_warm_up_model()
            self.model_runner.try_a_step()
        allocator.release_free_memory()
        allocator.keep_activations_mapped()
        return times
