"""`--quantization cpu_int12`, `cpu_int8` and `cpu_int4`, which quantise each layer of a checkpoint once it is read."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from cpu_ops._ops.pack import pack_blocks
from cpu_ops._runtime import settings
from cpu_ops._vllm_plugin.checkpoints.saved import reading
from cpu_ops._vllm_plugin.layers import linear, moe
from cpu_ops._vllm_plugin.layers.base import free
from cpu_ops._weights import recipes
from cpu_ops._weights.formats.blocks import BlockFormat
from cpu_ops._weights.packed_weight import PackedWeight

_watcher: Callable[[Tensor, str], None] | None = None


@contextlib.contextmanager
def only_watching(watcher: Callable[[Tensor, str], None]) -> Iterator[None]:
    """Tells `watcher` of each weight and its type, and quantises next to nothing. The model is then of no use."""
    global _watcher
    _watcher = watcher
    try:
        yield
    finally:
        _watcher = None


def _quantize(weight: Tensor, type_name: str) -> list[PackedWeight]:
    """Gives one weight, unless a saved checkpoint has these rows in several types."""

    def takes_integers(kind: str) -> bool:
        return kind == "INT12" or settings.blocks_take_int8()  # The setting is about 8 bits, and not 16.

    if _watcher:
        _watcher(weight, type_name)
        weight = weight.new_zeros(1, weight.shape[1])
    if runs := reading.stored_blocks(weight):
        options: Any = {"in_features": weight.shape[1], "dtype": weight.dtype}
        return [pack_blocks(blocks, kind, int8_activations=takes_integers(kind), **options) for kind, blocks in runs]
    return [PackedWeight(*BlockFormat.quantize(weight, type_name, takes_integers(type_name)))]


def _quantize_whole(weight: Tensor, type_name: str) -> PackedWeight:
    [packed] = _quantize(weight, type_name)
    return packed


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
        weights = [x for part, (type_name, _) in zip(parts, runs, strict=True) for x in _quantize(part, type_name)]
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
        return functools.partial(
            _quantize_whole, type_name=recipes.type_of_layer(self._quantize, name, self.moe.hidden_dim)
        )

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
            linear.attach(owners, _quantize_whole(weight, recipes.type_of_layer(quantize, "lm_head", weight.shape[1])))
            free(weight)
