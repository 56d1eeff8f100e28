"""Samples that every provider is tested on. Each is a function of the dtype."""

import functools

import torch
from hypothesis import strategies as st

from cpu_ops._ops.linear import ACTIVATIONS
from cpu_ops._testing.samples import PagedBatch


def _layer(dtype, batch, half, depth, activation, gated, extras):
    columns = 2 * half if gated else half
    x, weight = torch.randn(*batch, depth, dtype=dtype), torch.randn(columns, depth, dtype=dtype) / 4
    options = {"activation": activation, "gated": gated}
    if extras:
        options |= {
            "bias": torch.randn(columns, dtype=dtype),
            "residual": torch.randn(*batch, half, dtype=dtype),
            "out_scale": -0.22,
        }
    return x, weight, options


def _paged_batch(dtype, lengths, kv_heads, group, head_size, block_size, options):
    heads = kv_heads * group
    per_head = {"alibi_slopes": torch.rand(heads) / 8, "sinks": torch.randn(heads, dtype=dtype) * 3}
    options = {name: per_head.get(name, value) for name, value in options.items()}
    return PagedBatch(lengths, heads, kv_heads, head_size, dtype, block_size), options


layers = st.builds(
    functools.partial,
    st.just(_layer),
    batch=st.lists(st.integers(0, 7), max_size=3),
    half=st.integers(0, 70),
    depth=st.integers(0, 300),
    activation=st.sampled_from(ACTIVATIONS),
    gated=st.booleans(),
    extras=st.booleans(),
)

_request = st.tuples(st.integers(0, 40), st.integers(0, 600)).map(lambda r: (r[0], r[0] + r[1]))

paged_batches = st.builds(
    functools.partial,
    st.just(_paged_batch),
    lengths=st.lists(_request, min_size=1, max_size=4),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 7),
    head_size=st.sampled_from([1, 8, 33, 40, 64, 100]),
    block_size=st.sampled_from([16, 48, 128]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "causal": st.booleans(),
            "scale": st.sampled_from([0.0, -0.1, 0.3]),
            "sliding_window": st.integers(1, 200),
            "softcap": st.sampled_from([0.5, 50.0]),
            "alibi_slopes": st.none(),
            "sinks": st.none(),
        },
    ),
)
