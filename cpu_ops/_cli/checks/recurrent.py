"""Checks of the recurrent ops. Each request runs in several steps, so a wrong state shows in a later result."""

from collections.abc import Iterator

import torch

from cpu_ops._testing.recurrent import Convolution, Layer, Scan

_STEPS = [(37, 1, 0), (1, 1, 2), (2, 18, 1), (1, 1, 1)]


def _errors(layer: Layer) -> Iterator[float]:
    requests = [layer.tokens(sum(counts)) for counts in zip(*_STEPS, strict=True)]
    for request, out in zip(requests, layer.run_in_steps(requests, _STEPS), strict=True):
        yield layer.expected(request).error(out)


def convolution(dtype: torch.dtype) -> Iterator[float]:
    yield from _errors(Convolution(1061, 4, dtype))
    yield from _errors(Convolution(37, 3, dtype, bias=False, silu=False))


def mamba2(dtype: torch.dtype) -> Iterator[float]:
    yield from _errors(Scan("mamba2", 4, 2, 38, 83, dtype))


def gated_delta_rule(dtype: torch.dtype) -> Iterator[float]:
    yield from _errors(Scan("gated_delta_rule", 4, 2, 38, 83, dtype))
