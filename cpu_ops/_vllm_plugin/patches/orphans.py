"""Makes an engine's process end when its server does, and at once if it is told to while it starts.

If the server is killed, vLLM's engine stays, with all its memory. And until it has started, which can take minutes,
it only notes a signal. A worker's process does notice that its engine has gone, but not while it compiles.
Way out: vLLM's processes watch their parents from the start.
"""

import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch

_GRACE_SECONDS = 5
_held: dict[signal.Signals, Any] = {}  # vLLM's handlers, while the engine starts.


def end_with_parent() -> None:
    """Call it in one of vLLM's own processes."""

    def watch(parent: Any) -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], name="cpu-ops orphan", daemon=True).start()


def _watching(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def init(*args: Any, **kwargs: Any) -> None:
        """The executor is the first thing that an engine makes after it has loaded the plugins."""
        if multiprocessing.current_process().name.startswith("EngineCore"):
            end_with_parent()
            _held.update({number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGTERM, signal.SIGINT)})
        stock(*args, **kwargs)

    return init


def _with_vllms_handlers(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def start(*args: Any, **kwargs: Any) -> None:
        while _held:
            signal.signal(*_held.popitem())
        stock(*args, **kwargs)

    return start


PATCH = Patch(
    {
        "vllm.v1.executor.abstract:Executor.__init__": _watching,
        # The last thing that an engine's process does before it serves.
        "vllm.v1.engine.core:start_watch_dog": _with_vllms_handlers,
    }
)
