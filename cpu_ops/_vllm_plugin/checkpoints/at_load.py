"""`--quantization cpu_int12`, `cpu_int8` and `cpu_int4`, which quantise each layer of a checkpoint once it is read."""

import functools
import itertools
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from cpu_ops._runtime import settings
from cpu_ops._vllm_plugin.layers import linear, moe
from cpu_ops._vllm_plugin.layers.base import free
from cpu_ops._weights import recipes
from cpu_ops._weights.formats.blocks import BlockFormat
from cpu_ops._weights.packed_weight import PackedWeight


def _quantize(weight: Tensor, type_name: str) -> PackedWeight:
    takes_integers = type_name == "INT12" or settings.blocks_take_int8()  # The setting is about 8 bits, and not 16.
    return PackedWeight(*BlockFormat.quantize(weight, type_name, takes_integers))


class LinearAtLoad(OnlineLinearBase):
    """vLLM's base class holds a layer's tensors back until all have come, and only then gives the layer memory."""

    activation_quant_key = None

    def __init__(self, quantize: str, name: str) -> None:
        super().__init__()
        self._quantize, self._name = quantize, name

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.weight.numel() == 0:
            return  # It is already packed.
        if linear.vllm_reads_weight(layer):
            linear.attach([layer])
            return
        is_qkv = len(layer.logical_widths) == 3 and issubclass(type(layer), QKVParallelLinear)
        names = ["q_proj", "k_proj", "v_proj"] if is_qkv else [self._name]
        types = [recipes.type_of_layer(self._quantize, name, layer.input_size) for name in names]
        widths = layer.logical_widths if is_qkv else [len(layer.weight)]
        runs = [
            (x, sum(width for _, width in run))
            for x, run in itertools.groupby(zip(types, widths, strict=True), lambda pair: pair[0])
        ]
        parts = layer.weight.data.split([width for _, width in runs])
        weights = tuple(_quantize(part, type_name) for part, (type_name, _) in zip(parts, runs, strict=True))
        del parts
        linear.attach([layer], *weights)
        free(layer.weight)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.cpu_ops.forward(layer, x, bias)


class ExpertsAtLoad(OnlineMoEMethodBase):
    """experts.py supplies the methods that load and run the layer, and its reader calls `packer`."""

    def __init__(self, quantize: str, config: Any) -> None:
        super().__init__(config)
        self._quantize = quantize

    def packer(self, projection: str) -> Any:
        # The width of the model decides, since experts are narrow even in a large one.
        name = "down_proj" if projection == "w2" else "up_proj"
        return functools.partial(_quantize, type_name=recipes.type_of_layer(self._quantize, name, self.moe.hidden_dim))

    def process_weights_after_loading(self, layer: Any) -> None:
        raise NotImplementedError

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None


def method_for(quantize: str, layer: nn.Module, prefix: str) -> Any:
    if isinstance(layer, LinearBase):
        return UnquantizedLinearMethod() if moe.is_router(prefix) else LinearAtLoad(quantize, prefix.rpartition(".")[2])
    return ExpertsAtLoad(quantize, layer.moe_config) if isinstance(layer, RoutedExperts) else None


def quantize_embeddings(model: nn.Module, quantize: str) -> None:
    """Quantises the embeddings and LM heads. They come last, since vLLM decides only after loading which are tied."""
    for owners in linear.owners_of_weights(model):
        if all(isinstance(x, VocabParallelEmbedding) and linear.is_unquantized(x) for x in owners):
            weight = owners[0].weight
            linear.attach(owners, _quantize(weight, recipes.type_of_layer(quantize, "lm_head", weight.shape[1])))
            free(weight)
