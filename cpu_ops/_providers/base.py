"""The interface of a provider, and helpers for writing a provider's ops."""

import abc
import enum
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from cpu_ops._runtime.library import FAKES, FLOAT_DTYPES, define, ops
from cpu_ops._runtime.linear_args import LinearArgs

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Fusion(enum.Enum):
    """The fusions that a provider may lack. All providers fuse a bias, an activation, a scale and a residual."""

    GATE = "gate"  # The gate and up projections are two weights.
    MERGED_GATE = "merged gate"  # They are the two halves of one weight.
    NORM = "norm"
    LATE_SCALE = "late scale"  # A scale that is known only at run time.


class Provider(abc.ABC):
    """A set of kernels. The defaults here leave plain weights and attention to the native kernels."""

    # Its value in CPU_OPS_PROVIDER.
    name: str
    # An op with the schema of `cpu_ops::_linear`, so that the compiler can treat all providers alike.
    linear_op: Any
    # The compiler leaves these to Inductor, because this provider has no kernel that would be faster.
    missing_fusions: frozenset[Fusion] = frozenset()

    # Whether choosing it also sends it the calls that have no packed weight, through the next three members.
    takes_plain_operands = False
    write_kv_cache_op: Any = ops.write_kv_cache.default
    paged_attention_op: Any = ops.paged_attention.default

    def plain_linear(self, x: Tensor, weight: Tensor, *epilogue: Any) -> Tensor:
        """Takes the arguments of the public op `cpu_ops::linear`."""
        return ops.linear.default(x, weight, *epilogue)

    @abc.abstractmethod
    def load(self) -> tuple[torch.dtype, ...]:
        """Makes the provider ready, and returns the dtypes that it takes. Raises ValueError if it is not installed."""

    def compresses_by_default(self) -> bool:
        """Whether CPU_OPS_COMPRESS=auto compresses bfloat16 weights when this provider is chosen."""
        return False

    def can_pack(self, weight: Tensor) -> bool:
        """If not, the weight goes to the native packer, which also reports what is wrong with an invalid one."""
        return weight.dim() == 2 and weight.is_cpu and weight.layout == torch.strided and weight.dtype in FLOAT_DTYPES

    @abc.abstractmethod
    def pack(self, weight: Tensor, *, compress: bool, for_linear_only: bool) -> Tensor:
        """Copies a float weight [N, K] into the buffer that `linear_op` reads.

        With `for_linear_only`, `rows` will not be called on the result. Only the native provider is asked to compress.
        """

    @abc.abstractmethod
    def rows(self, data: Tensor, indices: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        """Reads rows of a weight back from the buffer that `pack` made."""


def op_like(native: str, name: str) -> Callable[[_Function], _Function]:
    """Registers a function as the op `cpu_ops::<name>`, with the schema and the fake of a native op."""
    signature = str(getattr(ops, native).default._schema).removeprefix(f"cpu_ops::{native}")
    # The fake is looked up on each call, since cpu_ops._ops registers it after this module is imported.
    return define(name, signature, lambda *args, **kwargs: FAKES[native](*args, **kwargs))


def check_arguments(native_op: Any, *arguments: Any) -> Tensor:
    """Runs only the argument checks of a native op, so that all providers raise the same errors.

    Returns an uninitialised tensor with the shape and dtype of the result.
    """
    ops._set_checks_only.default(True)
    try:
        return native_op(*arguments)
    finally:
        ops._set_checks_only.default(False)


def refuse_operands(provider: str, call: LinearArgs[Tensor], *names: str) -> None:
    """Raises if the call has an operand that the provider would otherwise ignore."""
    for name in names:
        if getattr(call, name) is not None:
            raise ValueError(f"cpu_ops.linear: it was given the fused operand {name}, which {provider} does not take")
