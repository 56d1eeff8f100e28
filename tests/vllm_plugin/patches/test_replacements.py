"""The functions that patches put in the place of vLLM's and torch's."""

import pytest
import torch
import torch.nn.functional as F

from cpu_ops._vllm_plugin.patches import logprobs, scalar_tails


@pytest.mark.parametrize("count", [1, 5, 300])
def test_the_likeliest_tokens_are_those_of_a_stable_sort(count):
    logits = torch.randint(-9, 9, (7, 300)).bfloat16()
    logits[2, 3:], logits[3], logits[4, 8] = -torch.inf, torch.nan, torch.nan
    assert torch.equal(logprobs.likeliest(logits, count), logits.argsort(descending=True, stable=True)[:, :count])


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in scalar_tails.FUNCTIONS), ("gelu", {"approximate": "tanh"})]
)
def test_an_activation_has_torchs_values_and_the_same_bits_anywhere(name, options, set_threads):
    ours, theirs = scalar_tails.FUNCTIONS[name], getattr(torch, name, None) or getattr(F, name)
    x = torch.cat([4 * torch.randn(100_003), torch.tensor([0, 25, -25, 200, -200, 1e30, -1e30])])
    set_threads(3)
    whole = ours(x, **options)
    torch.testing.assert_close(whole, theirs(x.double(), **options).float(), equal_nan=True)
    for start in (1, 7, 40_000):
        assert torch.equal(ours(x[start:], **options).nan_to_num(), whole[start:].nan_to_num())
