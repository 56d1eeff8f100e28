"""Lets several ranks start in a container, whose /dev/shm has 64 MB by default.

vLLM's queues between its processes take up to 240 MiB each. A message that does not fit goes over a socket anyway.
Way out: vLLM sizes its queues by the room that there is.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch

_CHUNK_BYTES = 256 << 10


def _with_small_chunks(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def init(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(stock).bind(*args, **kwargs)
        if "VLLM_MQ_MAX_CHUNK_BYTES_MB" not in os.environ:
            call.arguments["max_chunk_bytes"] = _CHUNK_BYTES
        stock(**call.arguments)

    return init


PATCH = Patch({"vllm.distributed.device_communicators.shm_broadcast:MessageQueue.__init__": _with_small_chunks})
