"""Keeps Python's garbage collector from visiting, again and again, the million objects that vLLM's imports make.

Only the command `vllm serve` is changed, and never a user's own program.
"""

import functools
import gc
import sys
from pathlib import Path


def _is_vllm_serve() -> bool:
    """A spawned process inherits `sys.argv`, but parses no command line, and so would never resume."""
    return [Path(word).name for word in sys.orig_argv[1:3]] == ["vllm", "serve"]


@functools.cache
def pause() -> None:
    """Called early in vLLM's imports. It acts only the first time."""
    if _is_vllm_serve():
        gc.disable()


def resume() -> None:
    """Called after those imports, as vLLM builds the parser of its command line."""
    if _is_vllm_serve():
        gc.freeze()
        gc.enable()
