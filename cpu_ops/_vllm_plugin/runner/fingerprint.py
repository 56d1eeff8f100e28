"""Hashes everything in a loaded model that its compiled graph may hold as a constant.

vLLM keys a saved graph by its configuration, and reuses it with no guards. But the graph also holds values from the
checkpoint, such as the KV cache's scales, a weight's format, and the size that a weight was compressed to.
"""

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from cpu_ops import PackedWeight
from cpu_ops._vllm_plugin.layers.base import OurLayer


def _constants(value: object) -> Iterator[object]:
    if isinstance(value, Tensor):
        yield value.shape, value.dtype
    elif isinstance(value, PackedWeight):
        yield value._signature()
    elif isinstance(value, OurLayer):
        yield type(value).__qualname__
        yield from _constants(vars(value))
    elif isinstance(value, dict):
        for key in sorted(key for key in value if isinstance(key, str) and key != "name_or_path"):
            yield key
            yield from _constants(value[key])
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _constants(item)
    elif isinstance(value, bool | int | float | str | torch.dtype | None):
        yield value
    else:
        yield type(value).__qualname__


def of(model: nn.Module) -> str:
    """Inductor builds its kernels for the CPU at hand, so this has that CPU's features too."""
    features = sorted(name for name, is_present in torch.cpu.get_capabilities().items() if is_present is True)
    constants = [
        torch.backends.cpu.get_cpu_capability(),
        features,
        *_constants([vars(module) for module in model.modules()]),
    ]
    return hashlib.sha256(repr(constants).encode()).hexdigest()[:16]
