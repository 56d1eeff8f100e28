"""Moves a model that vLLM builds and loads to our ops, wholly or not at all."""

import contextlib
import importlib
from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.model_loader import get_model_cls

import cpu_ops
from cpu_ops import _providers
from cpu_ops._vllm_plugin import dtype_of, follows, logger
from cpu_ops._vllm_plugin.checkpoints import at_load, configs, linear_kernels
from cpu_ops._vllm_plugin.checkpoints.saved import reading
from cpu_ops._vllm_plugin.layers import base, linear, recurrent
from cpu_ops._vllm_plugin.layers.attention import backend
from cpu_ops._vllm_plugin.layers.recurrent.state import Recurrent
from cpu_ops._vllm_plugin.refusal import not_served
from cpu_ops._vllm_plugin.speculation.config import has_draft_checkpoint

# The ISAs that multiply int16 much faster than floats.
_INT12_IS_FASTER = ("avx2", "avx2_vnni", "avx512_vnni")


@contextlib.contextmanager
@follows("vllm.v1.worker.cpu.model_states:resolve_model_state_cls")
def building(config: VllmConfig) -> Iterator[None]:
    """While it lasts, vLLM builds our recurrent layers. Any other is refused before a weight is read."""

    def check(parent: nn.Module, name: str, module: nn.Module) -> None:
        if isinstance(module, MambaBase) and not base.ours(module):
            raise not_served(f"recurrent layers of the class {type(module).__name__}")

    # vLLM refuses these only once they are loaded. Before that, some complain of the speculation that we turned on.
    if hasattr(get_model_cls(config.model_config), "get_model_state_cls"):
        raise not_served("this architecture, whose model state vLLM has only for GPUs")
    if recurrent.has_state(config.model_config):  # Importing vLLM's layers would slow every other start.
        importlib.import_module("cpu_ops._vllm_plugin.layers.recurrent.layers")
    with nn.modules.module.register_module_module_registration_hook(check):
        yield


def take_over(model: nn.Module, config: VllmConfig) -> None:
    """Quantised layers and experts are ours already, since each was packed as soon as its weights had been read."""
    linear_kernels.refuse_unserved_layers(model)
    if isinstance(config.quant_config, configs.AtLoadConfig):
        at_load.quantize_embeddings(model, config.quant_config.quantize)
    linear.pack_layers(model, config.model_config)
    # Layers on another pipeline rank, or in a draft model, can make vLLM give equal ones different block tables.
    sees_every_layer = config.parallel_config.pipeline_parallel_size == 1 and not has_draft_checkpoint(config)
    backend.attach(config, may_share_step=sees_every_layer)
    reading.finish(model)
    finish_weights(model)
    _summarise(model, config)


def finish_weights(model: nn.Module) -> None:
    """Does what vLLM has no call for, each time that weights have been loaded."""
    for _, module, layer in base.our_layers(model):
        if isinstance(layer, Recurrent):
            layer.pack(module)
    base.spread_over_nodes(model)


def _summarise(model: nn.Module, config: VllmConfig) -> None:
    counts = Counter(layer.kind for layer in {layer for _, _, layer in base.our_layers(model)})
    kinds = ["linear", "attention", *(kind for kind in ("recurrent", "expert") if counts[kind])]
    layers = ", ".join(f"{counts[kind]} {kind} layers" for kind in kinds)
    provider, threads = _providers.for_packing(dtype_of(config.model_config)), torch.get_num_threads()
    logger.info("cpu-ops: ISA %s, provider %s, %s, %d threads", cpu_ops.active_isa(), provider, layers, threads)
    if counts["expert"] and config.kernel_config.moe_backend != "auto":
        logger.warning("Cannot use %s MoE backend: cpu-ops runs its own MoE kernels", config.kernel_config.moe_backend)
    could_quantize = config.quant_config is None and config.model_config.head_dtype == config.model_config.dtype
    if could_quantize and cpu_ops.active_isa() in _INT12_IS_FASTER and config.parallel_config.rank == 0:
        logger.info("On this CPU, --quantization cpu_int12 is faster, and about as accurate as bfloat16")
