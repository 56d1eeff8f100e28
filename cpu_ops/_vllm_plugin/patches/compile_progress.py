"""Wraps each compilation, and no loading of a saved graph. Apply it with a context manager.

vLLM is silent for the minutes that it compiles, and only it knows whether it has found a saved graph.
Way out: vLLM reports its progress.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _wrapping(stock: Callable[..., Any], compiling: Callable[[], Any]) -> Callable[..., Any]:
    @contextlib.contextmanager
    def monitor_torch_compile(*args: Any, announce_start: bool = True, **kwargs: Any) -> Iterator[Any]:
        ours = compiling() if announce_start else contextlib.nullcontext()
        with ours, stock(*args, announce_start=announce_start, **kwargs) as result:
            yield result

    return monitor_torch_compile


PATCH = Patch({"vllm.compilation.decorators:monitor_torch_compile": _wrapping})
