"""What the platform tells the user: that it has taken over, or in one sentence why it cannot."""

import functools
import logging
import sys
from types import TracebackType

import cpu_ops
from cpu_ops._vllm_plugin import logger, refusal
from cpu_ops._vllm_plugin.platform.activation import Host

# What the API server raises, as a plain RuntimeError, after the engine's process has logged the real cause.
ENGINE_FAILED = "Engine core initialization failed. See root cause above."


@functools.cache
def announce(host: Host) -> None:
    """Says once, before the model is read, that cpu-ops is in charge."""
    logger.info("cpu-ops runs this model on the CPU, with its %s kernels", cpu_ops.active_isa())
    if host.amx and not host.has_stock_cpu_build:
        logger.warning(
            "This CPU has AMX, which cpu-ops does not use. vLLM's own CPU build does, so it is likely to be much "
            "faster on long prompts and large batches. If you install that build, cpu-ops stands aside."
        )


def shorten_refusals() -> None:
    """Makes a process that a refusal ends print only its sentence, unless VLLM_LOGGING_LEVEL is DEBUG."""
    print_traceback = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        message = ENGINE_FAILED if str(error).startswith(ENGINE_FAILED) else refusal.within(error)
        if kind is KeyboardInterrupt:  # vLLM raises this for SIGTERM too, while it starts.
            logger.info("Stopped by a signal")
        elif message and not logger.isEnabledFor(logging.DEBUG):
            print(f"error: {message}", file=sys.stderr)
        else:
            print_traceback(kind, error, traceback)

    sys.excepthook = excepthook
