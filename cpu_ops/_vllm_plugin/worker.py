"""vLLM's CPU worker, which here also packs the model, adds our passes, places threads and sizes the cache."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs
from vllm.utils.cpu_resource_utils import get_memory_node_info, get_visible_memory_node, parse_id_list
from vllm.v1.worker.cpu_worker import CPUWorker

import cpu_ops
from cpu_ops import _providers
from cpu_ops._runtime import machine as _machine
from cpu_ops._runtime import settings as _settings
from cpu_ops._runtime import threads as _threads
from cpu_ops._vllm_plugin import (
    allocator,
    attention,
    experts,
    fingerprint,
    internals,
    layers,
    logger,
    quantized,
    stock_build,
)
from cpu_ops._vllm_plugin.platform_class import CpuOpsPlatform
from inductor_lowerings._backend import with_our_pass

# Inductor decides from the first batch which of its own loops are worth threads.
_WARM_UP_TOKENS = 64
_WARM_UP_REQUESTS = 2


class Worker(CPUWorker):
    def init_device(self) -> None:
        CpuOpsPlatform.loan = stock_build.loan_for(self.vllm_config)  # This may be a new process.
        # Under the other executors, vLLM has started this process with its threads already placed.
        self._cpus: list[int] = []
        if self.parallel_config.distributed_executor_backend == "uni" and not _settings.openmp_binds_threads():
            binding = envs.VLLM_CPU_OMP_THREADS_BIND
            cpus = (
                _machine.cores(_machine.allowed_cpus())
                if binding in ("auto", "nobind")
                else parse_id_list(binding.split("|")[0])
            )
            torch.set_num_threads(_threads.count(cpus))
            self._cpus = [] if binding == "nobind" else cpus
        options = self.compilation_config.inductor_compile_config
        options.update(with_our_pass(options))
        internals.replace_top_k_top_p()
        internals.replace_logprobs()
        internals.replace_encoder_attention(attention.for_encoders)
        internals.keep_float8_scales()
        internals.silence_stock_advice()
        super().init_device()

    def load_model(self, **options: Any) -> None:
        internals.offer_kernels(
            int8=quantized.Int8Kernel,
            mixed=quantized.MixedPrecisionKernel,
            float8=quantized.Float8Kernel,
            keep_stock=stock_build.is_installed(),
        )
        _threads.bind(self._cpus)  # Before packing, so that each thread's panels land on its own NUMA node.
        with internals.stock_packing_skips(layers.is_ours), internals.expert_methods_from(experts.choose_method):
            super().load_model(**options)
        model = self.model_runner.get_model()
        quantized.refuse_others(model)
        linear = layers.adopt(model, self.model_config)
        if isinstance(self.vllm_config.additional_config, dict):
            self.vllm_config.additional_config["cpu_ops_model"] = fingerprint.of(model)
        attention.share_one_step(self.vllm_config)
        attending = sum(
            isinstance(getattr(module, "impl", None), attention.Impl)
            for module in self.compilation_config.static_forward_context.values()
        )
        mixtures = sum(hasattr(module, "cpu_ops_down") for module in model.modules())
        counts = f"{linear} linear layers, {attending} attention layers" + f", {mixtures} expert layers" * (
            mixtures > 0
        )
        provider = _providers.for_packing(self.model_config.dtype)
        logger.info(
            "cpu-ops: ISA %s, provider %s, %s, %d threads",
            cpu_ops.active_isa(),
            provider,
            counts,
            torch.get_num_threads(),
        )

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        with internals.stock_packing_skips(lambda layer: "cpu_ops_weight" in vars(layer)):
            super().reload_weights(*args, **kwargs)

    @contextlib.contextmanager
    def _warming_up(self) -> Iterator[None]:
        has_fingerprint = isinstance(self.vllm_config.additional_config, dict)
        with (
            internals.short_warm_up(self.model_runner, _WARM_UP_TOKENS, _WARM_UP_REQUESTS),
            internals.saved_graphs_load() if has_fingerprint else contextlib.nullcontext(),
        ):
            yield

    def determine_available_memory(self) -> int:
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            # vLLM's default is a share of all memory, as if it were a GPU's, and fails if others use some of it.
            nodes = get_visible_memory_node()
            free = min(get_memory_node_info(node).available_memory for node in nodes)
            cache.kv_cache_memory_bytes = free // 2 // math.ceil(self.parallel_config.local_world_size / len(nodes))
        with self._warming_up():
            return super().determine_available_memory()

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        with internals.cache_on_huge_pages():
            super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> Any:
        with self._warming_up():
            times = super().compile_or_warm_up_model()
        allocator.release_free_memory()
        allocator.keep_activations_mapped()
        return times
