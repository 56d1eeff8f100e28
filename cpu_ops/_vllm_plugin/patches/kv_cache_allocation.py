"""Allocates the KV cache on fresh huge pages, which read as zeros and take no memory until they are written."""

import torch
from torch import Tensor

from cpu_ops._runtime.library import ops
from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target


def _allocate(raw_size: int, device: torch.device) -> Tensor:
    return ops._allocate_streamed(raw_size).view(torch.int8)


PATCH = Patch(
    reason="vLLM writes zeros over the whole cache, which takes all of its memory at start-up, on small pages. "
    "`allocate_kv_cache` accepts an allocator, but the CPU runner has no way to pass one.",
    way_out="The runner's `initialize_kv_cache` passes an allocator on.",
    targets=[Target("vllm.v1.worker.utils:_allocate_kv_cache_buffer", "raw_size, device", lambda stock: _allocate)],
)
