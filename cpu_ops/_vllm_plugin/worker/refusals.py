"""Makes a worker's failure to start one sentence, which vLLM would bury under the tracebacks of several processes."""

import contextlib
import logging
import multiprocessing
import sys
from collections.abc import Iterator
from pathlib import Path
from traceback import extract_tb

import torch
from vllm.triton_utils.importing import TritonPlaceholder

from cpu_ops._vllm_plugin import logger, refusal


@contextlib.contextmanager
def in_one_sentence() -> Iterator[None]:
    """Some of vLLM's models call kernels for GPUs directly. The error that follows becomes a refusal too."""
    try:
        yield
    except Exception as error:
        kernel = _missing_kernel(error)
        is_vllms_process = multiprocessing.current_process().name.startswith(("EngineCore", "VllmWorker"))
        if (kernel or refusal.within(error)) and is_vllms_process and not logger.isEnabledFor(logging.DEBUG):
            sys.tracebacklimit = 0  # The refusal ends this process, so no other traceback is lost.
        if kernel:
            raise refusal.not_served(f"this architecture, for which vLLM's model calls {kernel}") from error
        raise


def _missing_kernel(error: BaseException) -> str | None:
    """Says what `error` shows to be missing, if that is one of the kernels that vLLM has only in its own builds."""
    if isinstance(error, AttributeError) and isinstance(error.obj, torch._ops._OpNamespace):
        return f"the op {error.obj.name}.{error.name}"
    # With no driver, vLLM has a stand-in for Triton, and a kernel stays a plain function. Launching one is a TypeError.
    is_launch = isinstance(error, TypeError) and error.args == ("'function' object is not subscriptable",)
    if is_launch or (isinstance(error, AttributeError) and isinstance(error.obj, TritonPlaceholder)):
        return f"a Triton kernel, in {Path(extract_tb(error.__traceback__)[-1].filename).name}"
    return _missing_kernel(error.__cause__) if error.__cause__ else None
