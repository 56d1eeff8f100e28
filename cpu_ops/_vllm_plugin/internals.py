"""All that reaches past vLLM's plugin interfaces. Check this file first against a new version of vLLM."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import utils as layer_utils
from vllm.v1.worker import utils as worker_utils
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


def silence_stock_advice() -> None:
    """Drops log lines that are untrue of our worker, which needs nothing preloaded and keeps its threads."""
    for name, words in (
        ("vllm.v1.worker.cpu_worker", "not found in LD_PRELOAD"),
        ("vllm.v1.worker.cpu_worker", "`torch.set_num_threads` after the thread binding"),
        ("vllm.utils.torch_utils", "Reducing Torch threads"),
    ):
        logging.getLogger(name).addFilter(functools.partial(_lacks, words))


def _lacks(words: str, record: logging.LogRecord) -> bool:
    return words not in str(record.msg)


@contextlib.contextmanager
def cache_on_huge_pages() -> Iterator[None]:
    """vLLM would write zeros over the whole cache. Fresh pages are zero too, and cost nothing until they are used."""

    def allocate(size: int, device: torch.device) -> Tensor:
        return ops._allocate_streamed(size).view(torch.int8)

    with mock.patch.object(worker_utils, "_allocate_kv_cache_buffer", allocate):
        yield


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
