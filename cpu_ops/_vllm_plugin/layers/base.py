"""The one thing that we add to a module of vLLM's: its attribute `cpu_ops`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from cpu_ops import PackedWeight
from cpu_ops._providers import NATIVE
from cpu_ops._runtime.library import ops
from cpu_ops._vllm_plugin import allocator


class OurLayer:
    """What a module holds in order to run on our ops: packed weights, a state, or the tensors of a step.

    Numbers from the checkpoint belong in its attributes, where runner/fingerprint.py sees them.
    """

    kind: str  # Its name in the log.
    can_unpack = True

    def packed_weights(self) -> Iterator[tuple[PackedWeight, int]]:
        """Yields each weight with its number of equal parts, of each of which every NUMA node gets a share."""
        return iter(())

    def unpack(self, module: Any) -> None:
        """Fills the parameters that were emptied as they were packed."""

    def pack(self, module: Any) -> None:
        """Takes its weights from the module's parameters, after those have been written."""


def ours(module: nn.Module) -> OurLayer | None:
    return vars(module).get("cpu_ops")  # A LoRA wrapper would forward `getattr` to the module that it wraps.


def our_layers(model: nn.Module) -> Iterator[tuple[str, Any, OurLayer]]:
    """Yields the name of each module that runs on our ops, that module, and our part of it."""
    return ((name, module, layer) for name, module in model.named_modules() if (layer := ours(module)))


def free(*parameters: nn.Parameter) -> None:
    """Empties parameters as soon as they are packed, so that loading holds only one layer twice at a time."""
    for parameter in parameters:
        parameter.data = torch.empty([0] * max(1, parameter.dim()), dtype=parameter.dtype)
    allocator.release_free_memory()


def parts_by_weight(model: nn.Module) -> dict[PackedWeight, int]:
    """Has each packed weight of a model once."""
    return dict(pair for _, _, layer in our_layers(model) for pair in layer.packed_weights())


def spread_over_nodes(model: nn.Module) -> None:
    """Puts each packed weight's columns on the NUMA nodes whose threads will multiply them, one weight at a time."""
    if ops._numa_nodes() > 1:
        for weight, parts in parts_by_weight(model).items():
            if weight._format.provider == NATIVE:
                weight._data = ops._spread_over_nodes(weight._data, parts)
