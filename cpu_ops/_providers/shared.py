"""What the providers' ops have in common."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from cpu_ops._runtime.library import FAKES, define, ops

_Function = TypeVar("_Function", bound=Callable[..., Any])


def op_like(native: str, name: str) -> Callable[[_Function], _Function]:
    """Registers a function as an op with the schema and the fake of one of ours."""
    signature = str(getattr(ops, native).default._schema).removeprefix(f"cpu_ops::{native}")
    return define(name, signature, FAKES[native])


def check(native: Any, *arguments: Any) -> Tensor:
    """Refuses all that our own op would. Returns an uninitialised result."""
    ops._set_checks_only.default(True)
    try:
        return native(*arguments)
    finally:
        ops._set_checks_only.default(False)


def refuse_fusions(provider: str, *operands: object) -> None:
    if any(isinstance(operand, Tensor) for operand in operands):
        raise ValueError(f"cpu_ops.linear: it was given a fused operand that {provider} does not take")
