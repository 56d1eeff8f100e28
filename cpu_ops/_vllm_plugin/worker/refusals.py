"""Shows a refusal as its one sentence, which vLLM would bury under the tracebacks of two or three processes.

A refusal is a ValueError whose message names cpu-ops or one of its settings. Programs that use vLLM as a library still
get the exception with its traceback, and so does anyone who sets VLLM_LOGGING_LEVEL=DEBUG.
"""

import contextlib
import logging
import multiprocessing
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from traceback import extract_tb
from types import TracebackType
from typing import TYPE_CHECKING

from cpu_ops._vllm_plugin.log import logger

if TYPE_CHECKING:
    from vllm.config import ModelConfig

# What the API server raises after the engine's process has logged the real cause.
ENGINE_FAILED = "Engine core initialization failed. See root cause above."


def find(error: BaseException) -> str | None:
    """Returns the message, if `error` is a refusal. pydantic wraps one that is raised while vLLM builds its config."""
    from pydantic import ValidationError

    cause = error.errors()[0].get("ctx", {}).get("error") if isinstance(error, ValidationError) else error
    is_refusal = isinstance(cause, ValueError) and re.search(r"(?<![\w/])(cpu-ops |CPU_OPS_)", str(cause))
    return str(cause) if is_refusal else None


def shorten_in_cli() -> None:
    """Makes the `vllm` command end with the refusal, in place of a traceback."""
    print_traceback = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        message = ENGINE_FAILED if str(error).startswith(ENGINE_FAILED) else find(error)
        if message and not logger.isEnabledFor(logging.DEBUG):
            print(f"error: {message}", file=sys.stderr)
        else:
            print_traceback(kind, error, traceback)

    sys.excepthook = excepthook


@contextlib.contextmanager
def shortened_in_child_process() -> Iterator[None]:
    """A refusal ends the engine's or the worker's process, so it is safe to turn that process's tracebacks off."""
    try:
        yield
    except ValueError as error:
        is_vllms_process = multiprocessing.current_process().name.startswith(("EngineCore", "VllmWorker"))
        if find(error) and is_vllms_process and not logger.isEnabledFor(logging.DEBUG):
            sys.tracebacklimit = 0
        raise


def _missing_kernel(error: BaseException) -> str | None:
    """Says what `error` shows to be missing, if that is one of the kernels that vLLM has only for other devices."""
    frame = extract_tb(error.__traceback__)[-1]
    if isinstance(error, TypeError) and "'function' object is not subscriptable" in str(error):
        return f"a Triton kernel, in {Path(frame.filename).name}"  # With no driver, vLLM leaves it a plain function.
    if op := re.search(r"'_OpNamespace' '(_\w*C\w*)' object has no attribute '(\w+)'", str(error)):
        return f"the op {op[1]}.{op[2]}"
    cause = error.__cause__ or error.__context__
    return _missing_kernel(cause) if cause and cause.__traceback__ else None


@contextlib.contextmanager
def of_missing_kernels(model: "ModelConfig") -> Iterator[None]:
    """Some of vLLM's models call kernels for GPUs directly. This turns the error that follows into a refusal."""
    try:
        yield
    except Exception as error:
        if kernel := _missing_kernel(error):
            raise ValueError(f"cpu-ops does not serve {model.architecture}: vLLM's model calls {kernel}") from error
        raise
