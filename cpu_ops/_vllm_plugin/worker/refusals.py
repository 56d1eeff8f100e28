"""Makes a worker's failure to start one sentence, which vLLM would bury under the tracebacks of several processes."""

import contextlib
import errno
import logging
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from traceback import extract_tb

import torch
from vllm import envs
from vllm.triton_utils.importing import TritonPlaceholder

from cpu_ops._vllm_plugin import logger, refusal


@contextlib.contextmanager
def in_one_sentence() -> Iterator[None]:
    """Two errors become refusals too: that of a model which calls a kernel for GPUs, and that of a full disk."""
    try:
        yield
    except Exception as error:
        ours = _as_refusal(error)
        is_vllms_process = multiprocessing.current_process().name.startswith(("EngineCore", "VllmWorker"))
        if (ours or refusal.within(error)) and is_vllms_process and not logger.isEnabledFor(logging.DEBUG):
            sys.tracebacklimit = 0  # The refusal ends this process, so no other traceback is lost.
        if ours:
            raise ours from error
        raise


def _as_refusal(error: Exception) -> refusal.Refusal | None:
    if kernel := _missing_kernel(error):
        return refusal.not_served(f"this architecture, for which vLLM's model calls {kernel}")
    if os.strerror(errno.ENOSPC) in str(error):  # Neither a failed write nor the C++ compiler says where.
        folders = {tempfile.gettempdir(): "TMPDIR", envs.VLLM_CACHE_ROOT: "VLLM_CACHE_ROOT"}
        fullest = min(filter(os.path.isdir, folders), key=lambda folder: shutil.disk_usage(folder).free)
        return refusal.Refusal(f"cpu-ops has no space left in {fullest}; free some, or move it with {folders[fullest]}")
    return None


def _missing_kernel(error: BaseException) -> str | None:
    """Says what `error` shows to be missing, if that is one of the kernels that vLLM has only in its own builds."""
    if isinstance(error, AttributeError) and isinstance(error.obj, torch._ops._OpNamespace):
        return f"the op {error.obj.name}.{error.name}"
    # With no driver, vLLM has a stand-in for Triton, and a kernel stays a plain function. Launching one is a TypeError.
    is_launch = isinstance(error, TypeError) and error.args == ("'function' object is not subscriptable",)
    if is_launch or (isinstance(error, AttributeError) and isinstance(error.obj, TritonPlaceholder)):
        return f"a Triton kernel, in {Path(extract_tb(error.__traceback__)[-1].filename).name}"
    return _missing_kernel(error.__cause__) if error.__cause__ else None
