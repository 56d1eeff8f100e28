import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import cpu_ops
from cpu_ops._testing import reference


def make_mask(kind, shape, dtype):
    if kind is None:
        return None
    keep = torch.rand(shape) > 0.4
    return (
        keep
        if kind == "bool"
        else torch.randn(shape).masked_fill(~keep, -torch.inf).to(dtype if kind == "same" else torch.float32)
    )


@given(
    batch=st.lists(st.integers(0, 2), max_size=2),
    group=st.integers(1, 3),
    queries=st.integers(0, 40),
    length=st.integers(0, 600),
    head_size=st.sampled_from([3, 16, 40, 64]),
    mask=st.sampled_from([None, "bool", "same", "float32"]),
    broadcast=st.lists(st.booleans(), min_size=3, max_size=3),
    is_causal=st.booleans(),
)
def test_any_call_matches_float64(isa, dtype, batch, group, queries, length, head_size, mask, broadcast, is_causal):
    query = torch.randn(*batch, queries, 2 * group, head_size, dtype=dtype).transpose(-2, -3)
    key, value = torch.randn(2, *batch, 2, length, head_size, dtype=dtype)
    shape = [1 if one else size for one, size in zip(broadcast, (2 * group, queries, length), strict=True)]
    arguments, options = (
        (query, key, value, make_mask(mask, shape, dtype)),
        {"is_causal": is_causal, "enable_gqa": True},
    )
    assert reference.attention(*arguments, **options).error(cpu_ops.attention(*arguments, **options)) <= 1


@pytest.mark.parametrize(
    ("query", "key", "options"),
    [
        ((5, 8), (9, 8), {"is_causal": True}),
        ((3, 9, 8), (3, 5, 8), {"is_causal": True, "scale": 2.0}),
        ((2, 4, 5, 8), (2, 2, 9, 8), {"enable_gqa": True}),
        ((2, 4, 5, 8), (1, 1, 9, 8), {}),
        ((1, 1, 5, 8), (2, 3, 9, 8), {}),
        ((5, 8), (2, 3, 9, 8), {}),
        ((2, 3, 5, 8), (2, 3, 9, 8), {"attn_mask": torch.arange(45.0).view(9, 5).T / 9}),
        ((2, 3, 5, 8), (2, 3, 9, 8), {"attn_mask": torch.arange(45).view(5, 9) > 20}),
        ((2, 3, 5, 8), (2, 3, 9, 8), {"attn_mask": torch.full((2, 1, 1, 9), torch.finfo().min)}),
    ],
)
def test_it_means_what_sdpa_means(query, key, options):
    tensors = torch.randn(query), torch.randn(key), torch.randn(key)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(*tensors, **options)
    torch.testing.assert_close(cpu_ops.attention(*tensors, **options), expected)
    assert (
        cpu_ops.attention(*(x.to("meta") for x in tensors), enable_gqa="enable_gqa" in options).shape == expected.shape
    )


@pytest.mark.native
def test_a_row_is_the_same_alone_and_in_a_batch(isa, dtype):
    query, key, value = torch.randn(3, 3, 4, 700, 32, dtype=dtype)
    whole = cpu_ops.attention(query, key, value, is_causal=True)
    assert torch.equal(
        cpu_ops.attention(query[1, 2, 650:651], key[1, 2, :651], value[1, 2, :651]), whole[1, 2, 650:651]
    )
