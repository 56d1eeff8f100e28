"""Reads the source of a traced function once, where torch reads and tokenises it again for each layer that called it.

Way out: `SourceInfo.add_code` skips a function that it already has.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _once_each(stock: Callable[..., None]) -> Callable[..., None]:
    added: dict[tuple[int, int], Any] = {}  # The values keep the objects alive, so that their ids stay theirs.

    def add_code(self: Any, code: CodeType) -> None:
        if (key := (id(self), id(code))) not in added:
            added[key] = self, code
            stock(self, code)

    return add_code


PATCH = Patch({"torch._dynamo.package:SourceInfo.add_code": _once_each})
