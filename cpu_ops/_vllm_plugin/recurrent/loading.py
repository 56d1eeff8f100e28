"""The runner's part in loading recurrent layers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.abstract import MambaBase

from cpu_ops._vllm_plugin import stock_build
from cpu_ops._vllm_plugin.layers import batch_invariance
from cpu_ops._vllm_plugin.recurrent.config import runs_on_our_ops


@contextlib.contextmanager
def building_our_layers(config: VllmConfig) -> Iterator[None]:
    """While it lasts, vLLM builds our recurrent layers. Any other is borrowed, or refused before a weight is read."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(nn.modules.module.register_module_module_registration_hook(_borrow_unless_ours))
        if runs_on_our_ops(config):
            from cpu_ops._vllm_plugin.recurrent import layers  # Importing vLLM's layers would slow every start.

            stack.enter_context(layers.registered())
        yield


def _borrow_unless_ours(parent: nn.Module, name: str, layer: nn.Module) -> None:
    if isinstance(layer, MambaBase) and not hasattr(layer, "cpu_ops_state"):
        feature = f"recurrent layers of the class {type(layer).__name__}"
        stock_build.require(feature)
        batch_invariance.note_borrowed_layer(feature)


def prepare_layers(model: nn.Module) -> int:
    """Prepares the weights of our layers, and returns how many there are."""
    layers: list[Any] = [layer for layer in model.modules() if "cpu_ops_state" in vars(layer)]
    for layer in layers:
        layer.cpu_ops_prepare()
    return len(layers)
