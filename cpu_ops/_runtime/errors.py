"""Keeps the refusals of our C++ ops ValueErrors on every release of torch.

They are `std::invalid_argument`, since the stable ABI has no class of its own. torch 2.16 makes that a RuntimeError.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

_REFUSAL = re.compile(r"cpu_ops(\.\w+)?: |CPU_OPS_\w+ ")


def _raising_value_errors(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except RuntimeError as error:
            if _REFUSAL.match(str(error)):
                raise ValueError(str(error)) from None
            raise

    return checked


def restore_value_errors(refuse: Callable[[], Any], packets: Iterable[Any]) -> None:
    """`refuse` makes a call that is refused. Where that is a ValueError already, the ops stay as they are."""
    with contextlib.suppress(ValueError):
        try:
            refuse()
        except RuntimeError:
            for packet in packets:
                for op in (packet, packet.default):
                    op._op = _raising_value_errors(op._op)
