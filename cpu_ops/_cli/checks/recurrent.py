"""Checks of the recurrent ops. Each request runs in several steps, so a wrong state shows in a later result."""

from collections.abc import Iterator

import torch

from cpu_ops._ops.recurrent import save_drafts
from cpu_ops._testing.recurrent import Convolution, Layer, Scan, batch_of

_STEPS = [(37, 1, 0), (1, 1, 2), (2, 18, 1), (1, 1, 1)]


def _errors(layer: Layer) -> Iterator[float]:
    requests = [layer.tokens(sum(counts)) for counts in zip(*_STEPS, strict=True)]
    for request, out in zip(requests, layer.run_in_steps(requests, _STEPS), strict=True):
        yield layer.expected(request).error(out)
    yield 0 if _drafts_leave_no_trace(layer) else torch.inf


def _drafts_leave_no_trace(layer: Layer) -> bool:
    """Two requests have 3 and 4 tokens, of which 2 and 1 are drafts. Run again, those must give the same bits."""
    tokens, state = layer.tokens(7), layer.stale_pages(2)
    batch = batch_of([3, 4], [0, 0], [1, 0])
    batch.drafts = torch.tensor([2, 1], dtype=torch.int32)
    first = layer.run(tokens, state, batch)
    saved = {name: x.new_empty(3, *x.shape[1:]) for name, x in tokens.items()}
    for name, x in tokens.items():
        save_drafts(saved[name].flatten(1), x.flatten(1), batch)
    return torch.equal(layer.run(saved, state, batch_of([2, 1], [1, 3], [1, 0])), first[[1, 2, 6]])


def convolution(dtype: torch.dtype) -> Iterator[float]:
    yield from _errors(Convolution(1061, 4, dtype))
    yield from _errors(Convolution(37, 3, dtype, bias=False, silu=False))


def mamba2(dtype: torch.dtype) -> Iterator[float]:
    yield from _errors(Scan("mamba2", 4, 2, 38, 83, dtype))


def gated_delta_rule(dtype: torch.dtype) -> Iterator[float]:
    yield from _errors(Scan("gated_delta_rule", 4, 2, 38, 83, dtype))
