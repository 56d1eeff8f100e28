"""vLLM's CPU worker, which here also sets up our runner, places the threads and sizes the KV cache."""

import math
from typing import Any

import torch
from vllm import envs
from vllm.utils.cpu_resource_utils import get_memory_node_info, get_visible_memory_node, parse_id_list
from vllm.v1.worker.cpu_worker import CPUWorker

from cpu_ops._runtime import machine, settings, threads
from cpu_ops._vllm_plugin import allocator, log, patches
from cpu_ops._vllm_plugin.platform_class import CpuOpsPlatform
from cpu_ops._vllm_plugin.runner.model_runner import ModelRunner, TritonModelRunner
from inductor_lowerings._backend import with_our_pass


class Worker(CPUWorker):
    def init_device(self) -> None:
        CpuOpsPlatform.choose_runner(self.vllm_config)  # The configuration may have been checked in another process.
        # Under the other executors, vLLM has started this process with its threads already placed.
        self._cpus: list[int] = []
        if self.parallel_config.distributed_executor_backend == "uni" and not settings.openmp_binds_threads():
            binding = envs.VLLM_CPU_OMP_THREADS_BIND
            cpus = (
                machine.cores(machine.allowed_cpus())
                if binding in ("auto", "nobind")
                else parse_id_list(binding.split("|")[0])
            )
            torch.set_num_threads(threads.count(cpus))
            self._cpus = [] if binding == "nobind" else cpus
        options = self.compilation_config.inductor_compile_config
        options.update(with_our_pass(options))
        patches.apply_permanent()
        log.drop_untrue_lines()
        super().init_device()
        # vLLM has no hook for the runner's class, and has just built its own. That one holds no model yet.
        runner = ModelRunner if CpuOpsPlatform.uses_standalone_cpu_model_runner() else TritonModelRunner
        self.model_runner = runner(self.vllm_config, self.device)

    def load_model(self, **options: Any) -> None:
        threads.bind(self._cpus)  # Bind before packing, so that each thread's panels land on its own NUMA node.
        super().load_model(**options)
        log.summarise_model(self.model_runner.layer_counts, self.model_config.dtype)

    def determine_available_memory(self) -> int:
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            # vLLM's default is a share of all memory, as if it were a GPU's, and fails if others use some of it.
            nodes = get_visible_memory_node()
            free = min(get_memory_node_info(node).available_memory for node in nodes)
            cache.kv_cache_memory_bytes = free // 2 // math.ceil(self.parallel_config.local_world_size / len(nodes))
        return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> Any:
        with self.model_runner.warm_up_mode():
            times = super().compile_or_warm_up_model()
        allocator.release_free_memory()
        allocator.keep_activations_mapped()
        return times
