"""Allocates the KV cache on fresh huge pages, which read as zeros and take no memory until they are written.

vLLM writes zeros over the whole cache, which takes all of its memory at start-up, on small pages.
Way out: the CPU runner passes an allocator on to `allocate_kv_cache`, which already accepts one.
"""

import torch
from torch import Tensor

from cpu_ops._runtime.library import ops
from cpu_ops._vllm_plugin.patches.mechanism import Patch, with_value


def _allocate(raw_size: int, device: torch.device) -> Tensor:
    return ops._allocate_streamed(raw_size).view(torch.int8)


PATCH = Patch({"vllm.v1.worker.utils:_allocate_kv_cache_buffer": with_value(_allocate)})
