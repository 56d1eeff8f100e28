"""What the user reads in vLLM's log while the server starts."""

import logging

import torch

import cpu_ops
from cpu_ops import _providers
from cpu_ops._vllm_plugin import logger

# Lines of vLLM's that are untrue of our worker, as the logger's name and a part of the message.
UNTRUE_LINES = (
    # Our worker needs nothing preloaded.
    ("vllm.v1.worker.cpu_worker", "not found in LD_PRELOAD"),
    # vLLM tries to drop to one thread after loading, and its own CPU worker then stops that.
    ("vllm.utils.torch_utils", "Reducing Torch threads"),
    ("vllm.v1.worker.cpu_worker", "`torch.set_num_threads` after the thread binding"),
)


def _is_true(record: logging.LogRecord) -> bool:
    return not any(record.name == name and words in str(record.msg) for name, words in UNTRUE_LINES)


def drop_untrue_lines() -> None:
    for name, _ in UNTRUE_LINES:
        logging.getLogger(name).addFilter(_is_true)


def summarise_model(layer_counts: dict[str, int], dtype: torch.dtype) -> None:
    layers = ", ".join(f"{count} {kind} layers" for kind, count in layer_counts.items() if count or kind != "expert")
    provider, threads = _providers.for_packing(dtype), torch.get_num_threads()
    logger.info("cpu-ops: ISA %s, provider %s, %s, %d threads", cpu_ops.active_isa(), provider, layers, threads)
