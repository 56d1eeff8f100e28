"""Puts a loaded model's linear layers and LM head on our kernels, with each weight in memory once."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

import cpu_ops
from cpu_ops._runtime.library import FLOAT_DTYPES
from cpu_ops._vllm_plugin.layers.base import OurLayer, free, ours
from cpu_ops._weights.formats.floating import FloatFormat
from cpu_ops._weights.packed_weight import PackedWeight, pack


class Linear(OurLayer):
    """A linear layer, an LM head or an embedding. Modules that are tied share one.

    Attributes:
        weights: Usually one. There are none if the weight stays plain, and several if the parts of a merged layer have
            different types. Their rows then follow each other.
        input_swap: If it is (b, c), the weight's columns are in the order [b, a, c], and an input's in [a, b, c].
    """

    kind = "linear"

    def __init__(self, module: Any, *weights: PackedWeight, input_swap: tuple[int, int] | None = None) -> None:
        self.weights, self.input_swap = weights, input_swap
        # zentorch's layout has no inverse, and we let it drop the plain values. Nor has quantising.
        formats = [weight._format for weight in weights]
        are_plain = all(type(x) is FloatFormat and x.provider != "zentorch" for x in formats)
        self.can_unpack = len(weights) < 2 and are_plain and not input_swap
        # A task of a gated MLP reads the same columns of the gate half and of the up half.
        sizes = getattr(module, "output_partition_sizes", [])
        self._parts = 2 if len(weights) == 1 and len(sizes) == 2 and sizes[0] == sizes[1] else 1

    def forward(self, module: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.input_swap:
            x = x.unflatten(-1, (-1, *self.input_swap)).transpose(-3, -2).flatten(-3)
        if len(self.weights) < 2:
            return cpu_ops.linear(x, self.weights[0] if self.weights else module.weight, bias)
        biases = [None] * len(self.weights) if bias is None else bias.split([x.shape[0] for x in self.weights])
        return torch.cat([cpu_ops.linear(x, *part) for part in zip(self.weights, biases, strict=True)], -1)

    def packed_weights(self) -> Iterator[tuple[PackedWeight, int]]:
        return ((weight, self._parts) for weight in self.weights)

    def unpack(self, module: Any) -> None:
        if module.weight.numel() == 0:  # Otherwise it has stayed plain, or a tied module has filled it.
            module.weight.data = self.weights[0].unpack()

    def pack(self, module: Any) -> None:
        if self.weights and module.weight.numel() > 0:
            self.weights = (_pack(module),)


def _pack(module: Any) -> PackedWeight:
    """An embedding or a head may have to give single rows of its weight."""
    weight = pack(module.weight, for_linear_only=isinstance(module.quant_method, UnquantizedLinearMethod))
    free(module.weight)
    return weight


class _Method:
    """What we override in vLLM's methods for unquantised layers."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.cpu_ops.forward(layer, x, bias)

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.cpu_ops.pack(layer)


class LinearMethod(_Method, UnquantizedLinearMethod):
    pass


class EmbeddingMethod(_Method, UnquantizedEmbeddingMethod):
    """For an embedding or an LM head."""

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        if not layer.cpu_ops.weights:
            return super().embedding(layer, input_)
        return layer.cpu_ops.weights[0]._rows(input_.flatten()).view(*input_.shape, layer.embedding_dim)


_METHODS: dict[type, type] = {UnquantizedLinearMethod: LinearMethod, UnquantizedEmbeddingMethod: EmbeddingMethod}


def is_unquantized(module: Any) -> bool:
    """Whether it is a linear layer or an embedding that still has vLLM's method. Checking that finds every subclass."""
    method, weight = vars(module).get("quant_method"), getattr(module, "weight", None)
    return type(method) in _METHODS and weight is not None and weight.dim() == 2 and weight.dtype in FLOAT_DTYPES


def vllm_reads_weight(module: nn.Module) -> bool:
    """vLLM marks the layers whose `weight` other code reads, such as MLA's `kv_b_proj`."""
    return getattr(module, "_cpu_skip_gemm_dispatch", False)


def owners_of_weights(model: nn.Module) -> list[list[Any]]:
    """For the weight of each unquantised layer, all modules that have it. An embedding comes before any other."""
    owners: dict[nn.Parameter, list[Any]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, []).append(module)
    weights = dict.fromkeys(module.get_parameter("weight") for module in model.modules() if is_unquantized(module))
    return [sorted(owners[weight], key=lambda module: not hasattr(module, "embedding_dim")) for weight in weights]


def attach(modules: list[Any], *weights: PackedWeight, input_swap: tuple[int, int] | None = None) -> None:
    """Makes modules that are tied run on these weights."""
    layer = Linear(modules[0], *weights, input_swap=input_swap)
    for module in modules:
        module.cpu_ops = layer


def _heads(model: nn.Module, config: ModelConfig) -> list[Any]:
    """Returns the LM heads. A model that has no such layer computes its logits with its embedding."""
    heads = [layer for layer in model.modules() if isinstance(layer, ParallelLMHead)]
    if heads or config.runner_type != "generate":
        return heads
    return [layer for layer in model.modules() if getattr(layer, "org_vocab_size", None) == config.get_vocab_size()][:1]


def pack_layers(model: nn.Module, config: ModelConfig) -> None:
    """Packs the unquantised layers. A weight that other code reads stays plain, and runs on the kernel for those."""
    heads = _heads(model, config)
    for owners in owners_of_weights(model):
        modules = list(filter(is_unquantized, owners))
        is_head = any(module in heads for module in modules)
        is_linear = any(isinstance(module.quant_method, UnquantizedLinearMethod) for module in modules)
        if not ours(modules[0]):
            # For logits in another dtype, vLLM reads the head's weight itself.
            is_wanted = config.head_dtype == config.dtype if is_head else is_linear
            only_we_read_it = modules == owners and not any(map(vllm_reads_weight, modules))
            attach(modules, *([_pack(modules[0])] if is_wanted and only_we_read_it else []))
        for module in modules:
            module.cpu_ops.kind = "linear" if is_head or is_linear else "embedding"
            module.quant_method = _METHODS[type(module.quant_method)]()
