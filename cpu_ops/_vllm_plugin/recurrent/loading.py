"""The runner's part in loading recurrent layers."""

from contextlib import AbstractContextManager, nullcontext

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.abstract import MambaBase

from cpu_ops._vllm_plugin import stock_build
from cpu_ops._vllm_plugin.layers import batch_invariance
from cpu_ops._vllm_plugin.recurrent.config import runs_on_our_ops


def building_our_layers(config: VllmConfig) -> AbstractContextManager[None]:
    if not runs_on_our_ops(config):
        return nullcontext()  # Importing vLLM's recurrent layers would slow every start.
    from cpu_ops._vllm_plugin.recurrent import layers

    return layers.registered()


def prepare_layers(model: nn.Module) -> int:
    """Prepares our layers' weights, and borrows or refuses the other recurrent layers. Returns how many are ours."""
    count = 0
    for layer in model.modules():
        if isinstance(layer, MambaBase) and hasattr(layer, "cpu_ops_state"):
            layer.cpu_ops_prepare()
            count += 1
        elif isinstance(layer, MambaBase):
            feature = f"recurrent layers of the class {type(layer).__name__}"
            stock_build.require(feature)
            batch_invariance.note_borrowed_layer(feature)
    return count
