"""Serves the methods of vLLM's worker that read or write a model's parameters, which we empty as we pack them.

For the length of such a call, float weights are unpacked into their parameters, so they are in memory twice. Quantised
weights cannot be put back into their checkpoint's layout, so the call is refused before it has read or written any.
"""

import contextlib
from collections.abc import Iterator

from torch import nn

from cpu_ops._vllm_plugin import allocator
from cpu_ops._vllm_plugin.layers.base import our_layers
from cpu_ops._vllm_plugin.refusal import Refusal


@contextlib.contextmanager
def unpacked(model: nn.Module, action: str, *, repack: bool = False) -> Iterator[None]:
    """Fills the parameters of packed layers. With `repack`, what they hold at the end becomes the layers' weights."""
    layers = list(our_layers(model))
    for name, _, layer in layers:
        if not layer.can_unpack:
            raise Refusal(
                f"cpu-ops does not serve {action} for this model: {name} is quantised or packed by zentorch, so its "
                "weight cannot be unpacked. Use the original checkpoint, which reload_weights can also load."
            )
    empty = [(x, x.data) for x in model.parameters() if x.numel() == 0]
    try:
        for _, module, layer in layers:
            layer.unpack(module)
        yield
        if repack:
            for _, module, layer in layers:
                layer.pack(module)
    finally:
        for parameter, data in empty:
            parameter.data = data
        allocator.release_free_memory()
