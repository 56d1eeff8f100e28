"""The LoRA op. `cpu-ops check` compares it with float64."""

import pytest
import torch

import cpu_ops
from cpu_ops._ops.lora import add_lora


@pytest.mark.parametrize("rank", [1, 16, 320])
def test_it_has_the_bits_of_two_linear_layers(rank, dtype, isa):
    x, before = torch.randn(60, 300, dtype=dtype), torch.randn(60, 200, dtype=dtype)
    a, b = torch.randn(2, rank, 300, dtype=dtype) / 16, torch.randn(2, rank, 200, dtype=dtype).transpose(1, 2)
    shrunk, adapters = cpu_ops.linear(x, a[1]), torch.ones(99, dtype=torch.long)
    for inputs in ((x, a), (shrunk, None)):
        y = before.clone()
        add_lora(y, *inputs, b, adapters)
        assert torch.equal(y, cpu_ops.linear(shrunk, b[1], residual=before))


@pytest.mark.parametrize(
    ("adapters", "column", "words"),
    [
        ([0, 2], 0, r"adapters\[1\] is 2, but there are 2"),
        ([0, -2], 0, r"adapters\[1\] is -2"),
        ([0], 0, "adapters has 1 entries, but y has 2 tokens"),
        ([0, 1], 3, "b has 6 rows and first_column is 3, but y has 8 columns"),
    ],
)
def test_bad_arguments_are_refused_before_y_changes(adapters, column, words):
    y = torch.zeros(2, 8)
    with pytest.raises(ValueError, match=words):
        add_lora(y, torch.ones(2, 5), torch.ones(2, 4, 5), torch.ones(2, 6, 4), torch.tensor(adapters), column)
    assert not y.any()
