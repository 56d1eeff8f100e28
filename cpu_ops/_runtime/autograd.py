"""Makes autograd raise an error for our ops, which have no derivatives.

`torch.library.register_autograd` could do that for the backward pass, but it silently drops forward-mode tangents, so
that `torch.func.jvp` would return zeros.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad


def autograd_kernel(op: Any) -> Callable[..., Any]:
    """The kernel to register for `op` at the Autograd dispatch key."""
    name = op.name().replace("::", ".")

    def run(keyset: Any, *args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keyset & torch._C._after_autograd_keyset, *args)

    class NoBackward(torch.autograd.Function):
        """Raises only when a gradient is asked for, since many programs run inference without turning them off."""

        @staticmethod
        def forward(_context: Any, keyset: Any, *args: Any) -> Any:
            return run(keyset, *args)

        @staticmethod
        def backward(*_: Any) -> NoReturn:
            raise RuntimeError(
                f"{name} is for inference and has no backward; call it under torch.no_grad() or torch.inference_mode()"
            )

    def kernel(keyset: Any, *args: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            raise RuntimeError(f"{name} is for inference and has no forward-mode derivative")
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return NoBackward.apply(keyset, *args)
        return run(keyset, *args)

    return kernel


def _has_tangent(argument: Any) -> bool:
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None
