"""Names all that a loaded model gives its graph as constants.

vLLM keys a saved graph by its configuration, and reuses it with no guards. But the graph also holds what came out of
the checkpoint: a cache's scales, a weight's format, and the size that it was compressed to.
"""

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from cpu_ops import PackedWeight


def _facts(value: object) -> Iterator[object]:
    if isinstance(value, Tensor):
        yield value.shape, value.dtype
    elif isinstance(value, PackedWeight):
        yield from _facts(vars(value))
    elif isinstance(value, dict):
        for key in sorted(key for key in value if isinstance(key, str)):
            yield key
            yield from _facts(value[key])
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _facts(item)
    elif isinstance(value, bool | int | float | str | torch.dtype | None):
        yield value
    else:
        yield type(value).__qualname__


def of(model: nn.Module) -> str:
    facts = [torch.backends.cpu.get_cpu_capability(), *_facts([vars(module) for module in model.modules()])]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
