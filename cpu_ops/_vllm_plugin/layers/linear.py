"""Puts a loaded model's linear layers and LM head on our kernels, with each weight in memory once."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

import cpu_ops
from cpu_ops._runtime.library import FLOAT_DTYPES
from cpu_ops._vllm_plugin import allocator, stock_build
from cpu_ops._weights.formats.floating import FloatFormat
from cpu_ops._weights.packed_weight import pack


def vllm_reads_weight(layer: nn.Module) -> bool:
    """vLLM marks the layers whose `weight` other code reads, such as MLA's `kv_b_proj`."""
    return getattr(layer, "_cpu_skip_gemm_dispatch", False)


def free_weight(layer: Any) -> None:
    """Frees the plain weight as soon as it is packed, so that loading holds only one layer twice at a time."""
    layer.weight.data = torch.empty(0, 0, dtype=layer.weight.dtype)
    allocator.release_free_memory()


def apply(layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    """`layer.cpu_ops_weight` is the packed weight, or None if it stays plain.

    If the parts of a merged layer have different types, it is a tuple of weights, whose rows follow each other.
    """
    weight = layer.cpu_ops_weight
    if not isinstance(weight, tuple):
        return cpu_ops.linear(x, layer.weight if weight is None else weight, bias)
    biases = [None] * len(weight) if bias is None else bias.split([part.shape[0] for part in weight])
    return torch.cat([cpu_ops.linear(x, *part) for part in zip(weight, biases, strict=True)], -1)


class _Method:
    """What we override in vLLM's methods."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return apply(layer, x, bias)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Packs a reloaded weight. It updates the PackedWeight in place, since tied layers share that object."""
        if layer.cpu_ops_weight is not None and layer.weight.numel() > 0:
            vars(layer.cpu_ops_weight).update(vars(layer.cpu_ops_pack(layer.weight)))
            free_weight(layer)

    def can_unpack(self, layer: Any) -> bool:
        """zentorch's layout has no inverse, and we let it drop the plain values. Nor has quantising."""
        weight = layer.cpu_ops_weight
        if not isinstance(weight, cpu_ops.PackedWeight):
            return weight is None
        return isinstance(weight._format, FloatFormat) and weight._format.provider != "zentorch"

    def unpack(self, layer: Any) -> None:
        """Fills `layer.weight` again, unless it stayed plain or a tied layer has already done so."""
        if layer.weight.numel() == 0:
            layer.weight.data = layer.cpu_ops_weight.unpack()


class LinearMethod(_Method, UnquantizedLinearMethod):
    pass


class EmbeddingMethod(_Method, UnquantizedEmbeddingMethod):
    """For an LM head, and for an embedding that is tied to it."""

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        if layer.cpu_ops_weight is None:
            return super().embedding(layer, input_)
        return layer.cpu_ops_weight._rows(input_.flatten()).view(*input_.shape, layer.embedding_dim)


_METHODS = {UnquantizedLinearMethod: LinearMethod, UnquantizedEmbeddingMethod: EmbeddingMethod}


def is_ours(layer: Any) -> bool:
    """Whether a layer is an unquantised linear layer or embedding. Checking its method finds every subclass."""
    # `vars` keeps a LoRA wrapper from matching, since that forwards every attribute to the layer that it wraps.
    method, weight = vars(layer).get("quant_method"), getattr(layer, "weight", None)
    return type(method) in _METHODS and weight is not None and weight.dim() == 2 and weight.dtype in FLOAT_DTYPES


def must_stay_unpacked(layer: Any) -> bool:
    """Whether vLLM must leave a layer alone as it loads it. Only its CPU build can pack a convolution's weight."""
    return is_ours(layer) or (layer.weight.dim() == 3 and not stock_build.is_installed())


def _heads(model: nn.Module, config: ModelConfig) -> list[Any]:
    """Returns the LM heads. A model that has no such layer computes its logits with its embedding."""
    heads = [layer for layer in model.modules() if isinstance(layer, ParallelLMHead)]
    if heads or config.runner_type != "generate":
        return heads
    return [layer for layer in model.modules() if getattr(layer, "org_vocab_size", None) == config.get_vocab_size()][:1]


def pack_layers(model: nn.Module, config: ModelConfig) -> int:
    """Packs the unquantised layers, and returns how many linear layers and heads now run on our kernels.

    A weight that other code reads stays plain, and runs on the kernel for plain weights.
    """
    owners: dict[int, list[Any]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(id(parameter), []).append(module)
    heads = _heads(model, config)

    # Layers that have a quantisation method are already packed.
    count = sum("cpu_ops_weight" in vars(module) and not is_ours(module) for module in model.modules())
    layer: Any
    for layer in filter(is_ours, model.modules()):
        tied = owners[id(layer.weight)]
        is_linear = isinstance(layer.quant_method, UnquantizedLinearMethod)
        if not hasattr(layer, "cpu_ops_weight"):
            # For logits in another dtype, vLLM reads the head's weight itself.
            wanted = config.head_dtype == config.dtype if any(owner in heads for owner in tied) else is_linear
            only_we_read_it = all(is_ours(owner) and not vllm_reads_weight(owner) for owner in tied)
            packer = functools.partial(pack, for_linear_only=is_linear and len(tied) == 1)
            packed = packer(layer.weight) if wanted and only_we_read_it else None
            for owner in tied:
                owner.cpu_ops_weight, owner.cpu_ops_pack = packed, packer
            if packed is not None:
                free_weight(layer)
        layer.quant_method = _METHODS[type(layer.quant_method)]()
        count += is_linear or layer in heads
    return count
