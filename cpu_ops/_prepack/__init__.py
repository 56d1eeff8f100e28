"""`prepack`, which packs a module's weights in place."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cpu_ops._prepack.packed_tensor import PackedTensor, is_packable
from cpu_ops._weights import recipes

_Module = TypeVar("_Module", bound=nn.Module)


def prepack(module: _Module, *, quantize: str | None = None) -> _Module:
    """Packs the weights of a module's `nn.Linear` layers in place, and frees the plain ones.

    `.weight` stays a parameter with the same shape, dtype and values, but no longer requires a gradient.
    To undo this, call `module.load_state_dict(module.state_dict(), assign=True)`.

    `quantize` is "int12", "int8" or "int4". It rounds the values too, which cannot be undone. With "int4", the layers
    that a model needs most keep 5 or 6 bits. They are known by their names in Transformers.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"cpu_ops.prepack: module is a {type(module).__name__}, but must be a torch.nn.Module")
    recipes.check("prepack", quantize)
    # Tied layers share a parameter, and must share its replacement.
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(id(parameter), []).append((layer, name))
    # MultiheadAttention does not call this layer, but reads its weight, and so would unpack it on every call.
    read_directly = {layer.out_proj for layer in module.modules() if isinstance(layer, nn.MultiheadAttention)}

    for path, layer in module.named_modules():
        weight = layer._parameters.get("weight")
        if weight is None or layer in read_directly or type(layer).forward is not nn.Linear.forward:
            continue
        block_type = None
        if quantize and (isinstance(weight, PackedTensor) or is_packable(weight)):
            block_type = recipes.type_of_layer(quantize, path.rpartition(".")[2], weight.shape[1])
        if isinstance(weight, PackedTensor):
            weight.repack(block_type)
        elif type(weight) is nn.Parameter and is_packable(weight):
            packed = nn.Parameter(PackedTensor.of(weight, block_type), requires_grad=False)
            vars(packed).update(vars(weight))
            for owner, name in owners[id(weight)]:
                setattr(owner, name, packed)
                if save_plain_values not in owner._state_dict_hooks.values():
                    owner._register_state_dict_hook(save_plain_values)
    return module


# A pickle of a whole module names this function, so it must stay importable from here.
def save_plain_values(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """The hook that puts ordinary tensors into a `state_dict`. A tied weight is one tensor under all its names."""
    for name, parameter in module._parameters.items():
        # With `keep_vars` the entry is the parameter itself, and stays so.
        if isinstance(parameter, PackedTensor) and state.get(prefix + name, parameter) is not parameter:
            plain = parameter._plain
            state[prefix + name] = next((other for other in state.values() if _is_same(other, plain)), plain)


def _is_same(other: Any, plain: Tensor) -> bool:
    return type(other) is Tensor and other.layout == torch.strided and other.is_cpu and other.is_set_to(plain)
