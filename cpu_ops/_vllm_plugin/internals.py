"""All that reaches past vLLM's plugin interfaces. Check this file first against a new version of vLLM."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import utils as layer_utils
from vllm.v1.worker.cpu import sampler

from cpu_ops._library import ops


def weight_is_read_directly(layer: nn.Module) -> bool:
    return getattr(layer, "_cpu_skip_gemm_dispatch", False)


@contextlib.contextmanager
def stock_packing_skips(is_ours: Callable[[nn.Module], bool]) -> Iterator[None]:
    """vLLM's own CPU build would pack these layers for oneDNN while they load, and drop their weights."""
    stock = layer_utils.dispatch_cpu_unquantized_gemm

    def dispatch(layer: nn.Module, remove_weight: bool) -> None:
        if not is_ours(layer):
            stock(layer, remove_weight)

    with mock.patch.object(layer_utils, "dispatch_cpu_unquantized_gemm", dispatch):
        yield


@contextlib.contextmanager
def without_preload_advice() -> Iterator[None]:
    """vLLM's worker warns unless tcmalloc and Intel's OpenMP are preloaded. Our kernels need neither."""

    def keep(record: logging.LogRecord) -> bool:
        return "not found in LD_PRELOAD" not in str(record.msg)

    logger = logging.getLogger("vllm.v1.worker.cpu_worker")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


@contextlib.contextmanager
def short_warm_up(runner: Any, tokens: int, requests: int) -> Iterator[None]:
    """vLLM warms up on its largest batch, which takes a CPU minutes. One small one compiles the same graph."""
    scheduler = runner.scheduler_config
    with (
        mock.patch.object(runner, "max_num_tokens", min(tokens, runner.max_num_tokens)),
        mock.patch.object(runner, "max_num_reqs", min(requests, runner.max_num_reqs)),
        mock.patch.object(scheduler, "max_num_seqs", min(requests, scheduler.max_num_seqs)),
    ):
        yield


def replace_top_k_top_p() -> None:
    """Without Triton, vLLM sorts the whole vocabulary for top-p."""

    def apply(logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True) -> Tensor:
        if k is not None or p is not None:
            logits = logits.to(torch.float32)
            ops._top_k_top_p.default(logits, k, p)
        return logits

    sampler.apply_top_k_top_p = apply
