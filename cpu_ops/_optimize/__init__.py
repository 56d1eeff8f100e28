"""`optimize`, which gives a user's own model packed weights, compiled blocks and replay.

docs/internals/optimize.md explains how.
"""

import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from cpu_ops._optimize.forward import Forward, Inference
from cpu_ops._optimize.regions import Compiler, Region, find_regions
from cpu_ops._prepack import prepack
from cpu_ops._weights import recipes

_Module = TypeVar("_Module", bound=nn.Module)


def optimize(model: _Module, *, quantize: str | None = None) -> _Module:
    """Makes a model fast for inference, in place, and returns it. It is compiled during its first calls.

    It may be any module, such as a model of Transformers or of sentence-transformers. It is put in `eval` mode, and
    needs no `inference_mode`. `quantize` is as for `prepack`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"cpu_ops.optimize: model is a {type(model).__name__}, but must be a torch.nn.Module")
    recipes.check("optimize", quantize)
    for name, parameter in model.named_parameters():
        if not parameter.is_cpu:
            raise ValueError(f"cpu_ops.optimize: {name} is on {parameter.device}, but must be on the CPU")
    for module in model.eval().modules():
        Forward.remove(module)
        if isinstance(module, nn.MultiheadAttention) and avoid_fast_path not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(avoid_fast_path)

    pretrained = list(_pretrained_models_in(model))
    if not pretrained:
        prepack(model, quantize=quantize)
        compilers: dict[type, Compiler] = {}
        for module in find_regions(model) or [model]:
            Region(module, compilers.setdefault(type(module), Compiler(type(module), mode="reduce-overhead")))
    else:
        from cpu_ops._optimize import transformers

        transformers.conv1d.make_linear(model)
        prepack(model, quantize=quantize)
        for each in pretrained:
            transformers.optimize(each)
    Inference(model)
    return model


# A pickle of a whole model names this function, so it must stay importable from here.
def avoid_fast_path(_attention: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The fast path of torch's own Transformer is one op, in which the compiler can reach no matmul.

    A layer avoids it if it has a hook, and its attention if the query is another tensor than the key.
    """
    return (args[0].view_as(args[0]), *args[1:]) if args and not args[0].is_nested else args


def _pretrained_models_in(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost models of Transformers. There can be none unless the user has imported it."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and isinstance(module, modeling.PreTrainedModel):
        yield module
    elif modeling:
        for child in module.children():
            yield from _pretrained_models_in(child)
