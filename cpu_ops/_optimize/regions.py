"""The parts of a model that are compiled. All blocks of one class share their graphs, and pass in their own weights."""

import collections
import contextlib
import contextvars
import functools
import itertools
import math
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from cpu_ops._optimize.forward import Forward
from cpu_ops._optimize.whole_call import unwatched

# Dynamo's default is 8. But T5's blocks alone need that many, and twice as many if they see single inputs and batches.
_MOST_GRAPHS = 64

_numbers = itertools.count()
_uncompiled = contextvars.ContextVar("cpu_ops_uncompiled", default=False)
is_uncompiled = _uncompiled.get


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    token = _uncompiled.set(True)
    try:
        yield
    finally:
        _uncompiled.reset(token)


def find_regions(module: nn.Module, block_class: Any = ()) -> list[nn.Module]:
    """The outermost repeated blocks, and any patch embeddings outside them. A `block_class` need not repeat."""
    blocks = _find(module, block_class)
    return blocks if any(not _is_patch_embedding(block) for block in blocks) else []


def _find(module: nn.Module, block_class: Any) -> list[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    counts = collections.Counter(type(child) for child in module.children() if is_list and _has_linear_layers(child))
    found = []
    for child in module.children():
        is_region = counts[type(child)] > 1 or isinstance(child, block_class) or _is_patch_embedding(child)
        found += [child] if is_region else _find(child, block_class)
    return list(dict.fromkeys(found))


def _has_linear_layers(module: nn.Module) -> bool:
    is_callable = type(module).forward is not nn.Module.forward
    return is_callable and any(isinstance(x, nn.Linear) for x in module.modules() if x is not module)


def _is_patch_embedding(module: nn.Module) -> bool:
    is_convolution = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)
    return is_convolution and module.kernel_size == module.stride and math.prod(module.kernel_size) > 1  # type: ignore[arg-type]


def _call(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@contextlib.contextmanager
def _dynamo_settings() -> Iterator[None]:
    configs: Any = torch._dynamo.config, torch.fx.experimental._config, torch.compiler.config
    dynamo, shapes, compiler = configs
    with (
        dynamo.patch(recompile_limit=_MOST_GRAPHS, specialize_float=True, skip_nnmodule_hook_guards=False),
        shapes.patch(use_duck_shape=False),  # Or two sizes that are equal by chance would have to stay equal.
        compiler.patch(dynamic_sources=r".*\.layer_idx"),  # Blocks of Transformers differ in that attribute.
    ):
        yield


class Compiler:
    """Compiles the `forward` of all modules of one class.

    Attributes:
        failure: Why they run uncompiled, or None.
    """

    def __init__(self, kind: type, **options: Any) -> None:
        self._name, self._options = kind.__name__, options
        self.failure: str | None = None

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        # Dynamo keeps graphs on a function's code, and remembers by its name which sizes have varied.
        code = _call.__code__.replace(co_name=f"{self._name}_{next(_numbers)}")
        return torch.compile(types.FunctionType(code, globals()), backend="cpu_ops", fullgraph=True, **self._options)

    def __call__(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        from torch._dynamo import exc

        if self.failure or is_uncompiled():
            return forward(*args, **kwargs)
        try:
            with _dynamo_settings(), unwatched():
                return self._compiled(forward, args, kwargs)
        except exc.FailOnRecompileLimitHit:
            failure = f"it has needed more than {_MOST_GRAPHS} graphs; TORCH_LOGS=recompiles shows why"
        except exc.TorchDynamoException as error:
            failure = str(error).strip().partition("\n")[0]
        result = forward(*args, **kwargs)  # If the arguments are at fault, this raises the model's own error.
        self.failure = failure
        warnings.warn(f"cpu_ops.optimize: {self._name} runs uncompiled from now on: {failure}", stacklevel=2)
        return result


class Region(Forward):
    def __init__(self, module: nn.Module, compiler: Compiler) -> None:
        super().__init__(module)
        self.compiler = compiler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() or not self.is_for_inference(args, kwargs):
            return self.__wrapped__(*args, **kwargs)
        return self.compiler(self.__wrapped__, args, kwargs)
