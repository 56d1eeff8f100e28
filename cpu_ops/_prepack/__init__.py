"""Packs a module's weights in place."""

from typing import Any, TypeVar

from torch import nn

from cpu_ops._ops.pack import pack_weight
from cpu_ops._prepack.packed_tensor import PackedTensor
from cpu_ops._runtime.library import FLOAT_DTYPES

_Module = TypeVar("_Module", bound=nn.Module)


def prepack(module: _Module) -> _Module:
    """Packs the weights of a module's `nn.Linear` layers in place, and holds each once.

    `.weight` stays a tensor of its shape and dtype, which other ops unpack. It no longer requires a gradient.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"cpu_ops.prepack: module is a {type(module).__name__}, but must be a torch.nn.Module")
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(id(parameter), []).append((layer, name))
    # It reads that weight itself, and would unpack it on every call.
    read_directly = {layer.out_proj for layer in module.modules() if isinstance(layer, nn.MultiheadAttention)}

    for layer in module.modules():
        if layer in read_directly or not _can_pack(layer):
            continue
        plain: Any = layer.weight
        packed = nn.Parameter(PackedTensor.of(pack_weight(plain)), requires_grad=False)
        for owner, name in owners[id(plain)]:
            setattr(owner, name, packed)
            if save_plain_values not in owner._state_dict_hooks.values():
                owner._register_state_dict_hook(save_plain_values)
    return module


def _can_pack(layer: nn.Module) -> bool:
    weight = layer._parameters.get("weight")
    return (
        type(layer).forward is nn.Linear.forward
        and type(weight) is nn.Parameter
        and weight.is_cpu
        and weight.dim() == 2
        and weight.dtype in FLOAT_DTYPES
    )


# A pickle of a whole module names this function, so it cannot move.
def save_plain_values(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for name, parameter in module._parameters.items():
        # With `keep_vars`, the entry is the parameter itself.
        if isinstance(parameter, PackedTensor) and state.get(prefix + name, parameter) is not parameter:
            state[prefix + name] = parameter.unpack_once(among=state.values())
