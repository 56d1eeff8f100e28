"""A 4-bit copy of a model's weights, with which it drafts.

Our ops read a weight's format from its bytes, so the model's own compiled code can run the copy, if each op is handed
the other weight. That needs no second model and no second compilation, and once such a pass has been recorded, it costs
nothing.
"""

from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from cpu_ops._runtime.library import ops
from cpu_ops._vllm_plugin import allocator
from cpu_ops._vllm_plugin.layers.base import our_layers
from cpu_ops._weights.formats.blocks import BlockFormat, block_of
from cpu_ops._weights.packed_weight import PackedWeight

_TYPE = "ROT4"

# A weight with fewer bits than this would gain too little, and is used as it is. Q5_1 has 6, and Q6_K 6.56.
_FEWEST_BITS = 6.25

# A lookup of embeddings reads next to nothing, so it keeps the model's weight.
_LOOKUPS = (ops._unpack_rows.default, ops._unpack_rows_out.default)


def _multiplied_weights(model: nn.Module) -> dict[PackedWeight, int]:
    """As `parts_by_weight`, without the embeddings that are no LM head."""
    layers = (layer for _, _, layer in our_layers(model) if layer.kind != "embedding")
    return dict(pair for layer in layers for pair in layer.packed_weights())


def _is_copied(weight: PackedWeight) -> bool:
    return 8 * weight.nbytes > _FEWEST_BITS * weight.shape.numel()


def bytes_of_weights_and_copy(model: nn.Module) -> tuple[int, int]:
    """The second counts a weight that is not copied too, since a pass reads it."""
    weights, (per_block, block_bytes) = _multiplied_weights(model), block_of(_TYPE)
    copies = (x.shape.numel() * block_bytes // per_block if _is_copied(x) else x.nbytes for x in weights)
    return sum(x.nbytes for x in weights), sum(copies)


class FourBitCopy(TorchDispatchMode):
    """Inside `with`, our ops get the copies in place of the weights. It has none before `make`."""

    def __init__(self) -> None:
        super().__init__()
        self._by_address: dict[int, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for copy in self._by_address.values())

    def make(self, model: nn.Module) -> None:
        """Quantises the model's present weights."""
        self._by_address.clear()
        for weight, parts in _multiplied_weights(model).items():
            if _is_copied(weight):
                _, data = BlockFormat.quantize(weight.unpack(), _TYPE)
                data = ops._spread_over_nodes(data, parts) if ops._numa_nodes() > 1 else data
                self._by_address[weight._data.data_ptr()] = data
        allocator.release_free_memory()

    def _substitute(self, argument: Any) -> Any:
        return self._by_address.get(argument.data_ptr(), argument) if isinstance(argument, Tensor) else argument

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "cpu_ops" or op in _LOOKUPS:
            return op(*args, **kwargs)
        return op(*map(self._substitute, args), **{name: self._substitute(x) for name, x in kwargs.items()})
