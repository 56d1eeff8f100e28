"""What the user reads in vLLM's log while the server starts."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Iterator

import torch

import cpu_ops
from cpu_ops import _providers
from cpu_ops._vllm_plugin import activation

# A child of vLLM's logger has vLLM's handlers, level and format.
logger = logging.getLogger("vllm.cpu_ops")

# Lines that are untrue or useless under cpu-ops, as the module that logs each and a part of its message.
MISLEADING_LINES = (
    ("torch.utils.cpp_extension", "No CUDA runtime is found"),
    ("torch._library.triton", "Triton not available"),
    # vLLM says this of the compilation mode that it has itself chosen for CPUs, which does use Inductor.
    ("vllm.config.vllm", "Inductor compilation was disabled by user settings"),
    # CPU_OPS_SPECULATE is such a method, and we test it on each version of vLLM that we serve.
    ("vllm.config.speculative", "Using custom speculative method"),
    # This is advice for a GPU's batches.
    ("vllm.config.vllm", "This may lead to suboptimal"),
    # Our worker needs nothing preloaded.
    ("vllm.v1.worker.cpu_worker", "not found in LD_PRELOAD"),
    ("vllm.v1.worker.cpu_worker", "without Intel OpenMP in"),
    # The size of the KV cache is often our default, and not the user's choice.
    ("vllm.v1.worker.cpu_worker", "Explicitly set ("),
    # vLLM wants one CPU thread for serving, which suits a GPU. Its own CPU worker then keeps them all.
    ("vllm.utils.torch_utils", "Reducing Torch threads"),
    ("vllm.utils.torch_utils", "is set; leaving Torch threads"),
    ("vllm.v1.worker.cpu_worker", "`torch.set_num_threads` after the thread binding"),
)


def _is_helpful(record: logging.LogRecord) -> bool:
    return not any(record.name == name and words in record.getMessage() for name, words in MISLEADING_LINES)


def _is_about_installed_module(record: logging.LogRecord) -> bool:
    """vLLM says that the optional module "a.b" "was found but failed to import" even if "a" is not installed."""
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, ModuleNotFoundError) and f"Module {error.name}." in record.getMessage())


def drop_misleading_lines() -> None:
    logging.getLogger("vllm.utils.import_utils").addFilter(_is_about_installed_module)
    for name, _ in MISLEADING_LINES:
        logging.getLogger(name).addFilter(_is_helpful)


@functools.cache
def announce(host: activation.Host) -> None:
    """Says once, before the model is read, that cpu-ops is in charge."""
    logger.info("cpu-ops runs this model on the CPU, with its %s kernels", cpu_ops.active_isa())
    if host.amx and not host.has_stock_cpu_build:
        logger.warning(
            "This CPU has AMX, which cpu-ops does not use. vLLM's own CPU build does, so it is likely to be much "
            "faster on long prompts and large batches. If you install that build, cpu-ops stands aside."
        )


def summarise_model(layer_counts: dict[str, int], dtype: torch.dtype) -> None:
    layers = ", ".join(
        f"{count} {kind} layers" for kind, count in layer_counts.items() if count or kind in ("linear", "attention")
    )
    provider, threads = _providers.for_packing(dtype), torch.get_num_threads()
    logger.info("cpu-ops: ISA %s, provider %s, %s, %d threads", cpu_ops.active_isa(), provider, layers, threads)


@contextlib.contextmanager
def compile_progress(interval: float = 15) -> Iterator[None]:
    """Logs a line every `interval` seconds, since the compiler itself is silent for minutes."""
    logger.info("Compiling the model. The first start can take minutes; --enforce-eager skips this, but serves slower.")
    start, finished = time.monotonic(), threading.Event()

    def report() -> None:
        while not finished.wait(interval):
            logger.info("Still compiling, after %d s", time.monotonic() - start)

    reporter = threading.Thread(target=report, name="cpu-ops compile progress")
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()
