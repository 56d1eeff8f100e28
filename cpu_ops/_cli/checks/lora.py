"""Checks of the LoRA op. The reference rounds the first product with `linear`, which has checks of its own."""

from collections.abc import Iterator

import torch

import cpu_ops
from cpu_ops._ops.lora import add_lora
from cpu_ops._testing import reference


def adapters(dtype: torch.dtype) -> Iterator[float]:
    k, n, first_column = 301, 147, 5
    for rank in (16, 5):
        a, b = torch.randn(3, rank, k, dtype=dtype) / 16, torch.randn(3, n, rank, dtype=dtype)
        chosen = torch.cat([torch.full((60,), 2), torch.arange(11) % 3 - 1])
        x, before = (
            torch.randn(len(chosen), k, dtype=dtype),
            torch.randn(len(chosen), first_column + n + 2, dtype=dtype),
        )
        y, is_changed = before.clone(), torch.zeros(before.shape, dtype=torch.bool)
        add_lora(y, x, a, b, chosen, first_column)
        for adapter in range(len(a)):
            place = chosen == adapter, slice(first_column, first_column + n)
            shrunk = cpu_ops.linear(x[place[0]], a[adapter])
            yield reference.linear(shrunk, b[adapter], residual=before[place]).error(y[place])
            is_changed[place] = True
        yield reference.exact_error(y[~is_changed], before[~is_changed])
