"""What `optimize` puts in the place of a module's `forward`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


# A pickle of a whole model names this class, so it must stay importable from here.
class ClassForward(functools.partial[Any]):
    """The `forward` of a module's class. A pickle of the bound method opens only if its function has that name."""

    def __new__(cls, module: nn.Module) -> "ClassForward":
        return super().__new__(cls, type(module).forward, module)

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassForward, self.args


class Forward:
    """Installs itself on a module, in front of the `forward` that it had. That is `__wrapped__`, as for a decorator."""

    __wrapped__: Any

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        functools.update_wrapper(self, module.forward, updated=())
        module.forward = self

    @property
    def __code__(self) -> Any:
        """`torch.export` asks for it."""
        return type(self.module).forward.__code__

    @staticmethod
    def remove(module: nn.Module) -> None:
        while isinstance(module.forward, Forward):
            module.forward = module.forward.__wrapped__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module gets the original `forward`."""
        original = self._to_pickle()
        if isinstance(original, Forward | ClassForward):
            return original.__reduce__()
        return functools.partial, (original,)

    def _to_pickle(self) -> Any:
        is_of_class = getattr(self.__wrapped__, "__func__", None) is type(self.module).forward
        return ClassForward(self.module) if is_of_class else self.__wrapped__

    def is_for_inference(self, args: Any, kwargs: Any) -> bool:
        """It is not if the caller traces the module, trains it, or wants the gradient of an input."""
        if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting() or torch._C._is_tracing():
            return False
        if self.module.training:
            return False
        return not torch.is_grad_enabled() or not any(
            isinstance(x, Tensor) and x.requires_grad for x in tree_leaves((args, kwargs))
        )


class Inference(Forward):
    """Turns gradients off."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_for_inference(args, kwargs):
            return self.__wrapped__(*args, **kwargs)
        with torch.no_grad():
            return self.__wrapped__(*args, **kwargs)
