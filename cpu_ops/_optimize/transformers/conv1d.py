"""GPT-2's `Conv1D` is a linear layer whose weight is stored as [K, N]. It becomes an `nn.Linear`."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from cpu_ops._prepack import save_plain_values


def make_linear(model: nn.Module) -> None:
    """A `state_dict` keeps the layout of `Conv1D`."""
    layers: list[Any] = [layer for layer in model.modules() if type(layer) is Conv1D]
    for layer in layers:
        layer.__class__ = nn.Linear
        layer.in_features, layer.out_features = layer.weight.shape
        layer.weight = nn.Parameter(layer.weight.detach().T.contiguous(), layer.weight.requires_grad)
        layer._register_state_dict_hook(save_plain_values)
        layer._register_state_dict_hook(transpose_weight)
        layer.register_load_state_dict_pre_hook(transpose_weight)


# A pickle of a whole model names this function, so it must stay importable from here.
def transpose_weight(_layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if (name := f"{prefix}weight") in state:
        state[name] = state[name].T.contiguous()
