"""Puts each packed weight's columns on the NUMA nodes whose threads will multiply them."""

from collections.abc import Iterator

from torch import nn

from cpu_ops import PackedWeight
from cpu_ops._providers import NATIVE
from cpu_ops._runtime.library import ops


def _weights_and_parts(layer: nn.Module) -> Iterator[tuple[PackedWeight, int]]:
    """Yields a layer's weights, each with the number of equal parts of which every node gets a share."""
    fields = vars(layer)
    if isinstance(weight := fields.get("cpu_ops_weight"), PackedWeight):
        # A task of a gated MLP reads the same columns of the gate half and of the up half.
        sizes = fields.get("output_partition_sizes", ())
        yield weight, 2 if len(sizes) == 2 and sizes[0] == sizes[1] else 1
    elif isinstance(weight, tuple):
        yield from ((part, 1) for part in weight)
    if "cpu_ops_down" in fields:
        gate_up, down = fields["cpu_ops_gate_up"], fields["cpu_ops_down"]
        yield gate_up.weight, 2 * gate_up.experts
        yield down.weight, down.experts


def parts_by_weight(model: nn.Module) -> dict[PackedWeight, int]:
    """Has each packed weight of a model once."""
    return dict(pair for layer in model.modules() for pair in _weights_and_parts(layer))


def spread_weights(model: nn.Module) -> None:
    """Copies one weight at a time. With one node it does nothing."""
    if ops._numa_nodes() == 1:
        return
    for weight, parts in parts_by_weight(model).items():
        if weight._format.provider == NATIVE:
            weight._data = ops._spread_over_nodes(weight._data, parts)
