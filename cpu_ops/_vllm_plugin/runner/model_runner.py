"""The model runner, which loads the model and runs each step. docs/internals/decode-step.md follows a step through."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from vllm.config import CompilationMode
from vllm.v1.worker.cpu.kv_connector import NO_OP_KV_CONNECTOR
from vllm.v1.worker.cpu.model_runner import CPUModelRunner
from vllm.v1.worker.cpu.sampler import CPUSampler
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from cpu_ops._runtime import settings
from cpu_ops._vllm_plugin import connectors, log, logger
from cpu_ops._vllm_plugin.attention import impl
from cpu_ops._vllm_plugin.layers import batch_invariance, linear, moe, numa
from cpu_ops._vllm_plugin.patches import (
    kv_cache_allocation,
    moe_method,
    saved_graph,
    saved_transformers_graph,
    skip_stock_packing,
)
from cpu_ops._vllm_plugin.quantization import at_load, configs, linear_kernels
from cpu_ops._vllm_plugin.recurrent import loading as recurrent
from cpu_ops._vllm_plugin.runner import fingerprint, replay, sampler
from cpu_ops._vllm_plugin.runner.decode import DecodeOverrides
from cpu_ops._vllm_plugin.runner.requests import RequestOverrides
from cpu_ops._vllm_plugin.speculation.verify import SpeculationOverrides

# vLLM warms up on its largest batch, which takes minutes on a CPU. A small batch compiles the same graph, but it must
# not be tiny, because Inductor decides from the first batch which of its own loops are worth threads.
_WARM_UP_TOKENS = 64
_WARM_UP_REQUESTS = 2

_VllmRunner: Any = object  # Tells mypy that the mixin's base classes supply the members that it uses.


class _RunnerOverrides(_VllmRunner):
    """The overrides that ModelRunner and TritonModelRunner share."""

    layer_counts: dict[str, int]  # How many layers of each kind run on our kernels.
    kv_connector: Any
    max_num_tokens: int
    max_num_reqs: int

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Lets vLLM build the model and read its weights, and then moves its layers to our kernels."""
        batch_invariance.start_loading()
        # Quantised and MoE layers are packed during this call, each as soon as its weights have been read.
        with (
            recurrent.building_our_layers(self.vllm_config),
            skip_stock_packing.PATCH.applied(linear.must_stay_unpacked),
            moe_method.PATCH.applied(moe.choose_method),
            saved_transformers_graph.PATCH.applied(),
        ):
            super().load_model(*args, **kwargs)
            self.load_draft_model()
        model, draft = self.get_model(), self.get_draft_model()
        if draft is not None:  # Pack the two together, since a draft model may share weights with its target.
            model = nn.ModuleList([model, draft])
        linear_kernels.refuse_unserved_layers(model)  # Raises for a quantised layer that none of our kernels has taken.
        if isinstance(quantization := self.vllm_config.quant_config, configs.AtLoadConfig):
            at_load.quantize_embeddings(model, quantization.quantize)
        recurrent_layers = recurrent.prepare_layers(model)
        linear_layers = linear.pack_layers(model, self.model_config)
        numa.spread_weights(model)
        attention_layers = impl.prepare_for_tracing(self.vllm_config)

        # Our MoE method stores each layer's packed down projection as `cpu_ops_down`.
        moe_layers = sum(hasattr(module, "cpu_ops_down") for module in model.modules())
        self.layer_counts = {
            "linear": linear_layers,
            "attention": attention_layers,
            "recurrent": recurrent_layers,
            "expert": moe_layers,
        }
        if self._can_reuse_saved_graph():
            self.vllm_config.additional_config["cpu_ops_model"] = fingerprint.of(model)
        self._log_substitutions()

    def load_draft_model(self) -> None:
        """vLLM's Triton runner has loaded its own."""

    def start_speculating(self, free_bytes: int) -> None:
        """Called once the model is loaded. `free_bytes` is the memory that is not yet spoken for."""

    @contextmanager
    def compiling_draft(self) -> Iterator[None]:
        """vLLM would give a draft's graph the key of its target's, if their configurations and classes were alike."""
        keys = self.vllm_config.additional_config if self._can_reuse_saved_graph() else {}
        keys["cpu_ops_draft"] = True
        try:
            yield
        finally:
            del keys["cpu_ops_draft"]

    def _log_substitutions(self) -> None:
        """Says where the model runs differently from what its configuration or the user's flags name."""
        if self.layer_counts["expert"] and (backend := self.vllm_config.kernel_config.moe_backend) != "auto":
            logger.warning("Cannot use %s MoE backend: cpu-ops runs its own MoE kernels", backend)

    def _can_reuse_saved_graph(self) -> bool:
        """A saved graph is safe to load only if its key includes the model's fingerprint.

        The fingerprint gets into the key through `additional_config`, unless the user has made that something other
        than a dict.
        """
        return isinstance(self.vllm_config.additional_config, dict)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        with skip_stock_packing.PATCH.applied(lambda layer: "cpu_ops_weight" in vars(layer)):
            super().reload_weights(*args, **kwargs)
        recurrent.prepare_layers(self.get_model())
        numa.spread_weights(self.get_model())

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        with kv_cache_allocation.PATCH.applied():
            super().initialize_kv_cache(*args, **kwargs)
        if (layers := impl.our_layers(self.vllm_config)) and self.kv_connector is not NO_OP_KV_CONNECTOR:
            self.kv_connector = connectors.LayerHooks(self.kv_connector, layers)

    def warming_up_model(self) -> None:
        compiles = self.compilation_config.mode != CompilationMode.NONE
        with self.warm_up_mode(), self._obey_enforce_eager(), log.compile_progress() if compiles else nullcontext():
            super().warming_up_model()

    def try_a_step(self) -> None:
        """Runs a model that is not compiled, so that one which lacks a kernel fails now and not at a request."""
        if self.compilation_config.mode == CompilationMode.NONE:
            self._dummy_run(min(_WARM_UP_REQUESTS, self.max_num_tokens))

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        """The first half of a step: prepares the batch and runs the model."""
        with self._obey_enforce_eager():
            return super().execute_model(*args, **kwargs)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        """The second half of a step: runs the LM head and the sampler."""
        with self._obey_enforce_eager():
            return super().sample_tokens(*args, **kwargs)

    def _obey_enforce_eager(self) -> AbstractContextManager[Any]:
        """Under --enforce-eager, turns `torch.compile` off, so that no C++ compiler is needed.

        vLLM would otherwise still compile some helpers, such as the grouped top-k router.
        """
        return torch.compiler.set_stance("force_eager") if self.model_config.enforce_eager else nullcontext()

    @contextmanager
    def warm_up_mode(self) -> Iterator[None]:
        """Lowers the limits from which vLLM sizes its warm-up batches, and lets it load a saved graph."""
        scheduler = self.scheduler_config
        limits = self.max_num_tokens, self.max_num_reqs, scheduler.max_num_seqs
        small = _WARM_UP_TOKENS, _WARM_UP_REQUESTS, _WARM_UP_REQUESTS
        self.max_num_tokens, self.max_num_reqs, scheduler.max_num_seqs = map(min, limits, small)
        try:
            with saved_graph.PATCH.applied() if self._can_reuse_saved_graph() else nullcontext():
                yield
        finally:
            self.max_num_tokens, self.max_num_reqs, scheduler.max_num_seqs = limits


class ModelRunner(SpeculationOverrides, DecodeOverrides, RequestOverrides, _RunnerOverrides, StandaloneCPUModelRunner):
    """The usual runner. It extends vLLM's Triton-free runner, and stock_ops.py supplies the ops which that calls."""

    sampler: CPUSampler | None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.sampler is not None:  # Pooling models have none, and nor do pipeline ranks before the last.
            self.sampler = sampler.replacing(self.sampler, self)
        self.serve_request_features()


class TritonModelRunner(_RunnerOverrides, CPUModelRunner):
    """Extends vLLM's Triton runner, for features that ModelRunner lacks, such as diffusion models."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if settings.replay():
            replay.log_refusal("this configuration needs vLLM's Triton runner")
        super().load_model(*args, **kwargs)
