"""Bad input is refused by name, before anything is written."""

import re

import pytest
import torch
from torch.autograd import forward_ad

import cpu_ops
from cpu_ops._runtime.library import ops, use_isa
from cpu_ops._testing.samples import PagedBatch


def refused(message):
    return pytest.raises((ValueError, RuntimeError), match=re.escape(message))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 5)}, "linear: x has shape [2, 5], but must be [..., 4] for a weight of [3, 4]"),
        ({"x": torch.ones(())}, "x has shape []"),
        ({"x": torch.ones(2, 4).half()}, "x is float16, but must be float32, like weight"),
        ({"x": torch.ones(2, 4, device="meta")}, "x is on meta, but must be on the CPU"),
        ({"weight": torch.ones(3, 4).double()}, "weight is float64, but must be float32, bfloat16 or float16"),
        ({"weight": torch.ones(12)}, "weight has shape [12], but must be [N, K]"),
        ({"bias": torch.ones(4)}, "bias has shape [4], but must be [N] = [3]"),
        ({"bias": torch.ones(3).bfloat16()}, "bias is bfloat16, but must be float32"),
        ({"residual": torch.ones(3)}, "residual has shape [3], but must be the output's = [2, 3]"),
        ({"gated": True}, "weight has 3 rows, but gated takes an even number"),
        ({"activation": "swish"}, "activation is 'swish', but must be one of (None, 'relu'"),
    ],
)
def test_linear(change, message):
    with refused(message):
        cpu_ops.linear(**{"x": torch.ones(2, 4), "weight": torch.ones(3, 4)} | change)


def test_a_packed_weight_is_checked_on_every_call():
    x, packed = torch.ones(2, 4), cpu_ops.pack_weight(torch.ones(3, 4))
    for data, message in [
        (packed._data[:-4], "bytes, but its layout takes"),
        (packed._data[:5], "no layout id"),
        (torch.zeros_like(packed._data), "no layout id"),
        (packed._data[::2], "strided or shifted view"),
    ]:
        with refused(message):
            ops._linear(x, data, 3)
    with refused("rows[1] is 3, but weight has 3 rows"):
        packed._rows(torch.tensor([0, 3]))
    with refused("activation is 5, but must be from 0 to 4"):
        ops.linear(x, torch.ones(3, 4), None, 5)


@pytest.mark.skipif(cpu_ops.active_isa() == "portable", reason="needs a second ISA")
def test_a_weight_of_another_isa_is_refused():
    packed, isa = cpu_ops.pack_weight(torch.ones(3, 4)), cpu_ops.active_isa()
    with use_isa("portable"), refused(f"weight has the layout of {isa}, but the active ISA is portable"):
        cpu_ops.linear(torch.ones(2, 4), packed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_table": torch.tensor([[1, 2], [4, 0]])}, "block_table[1, 0] is 4, but kv_cache has 4 blocks"),
        ({"block_table": torch.tensor([[1, -1], [3, 0]])}, "block_table[0, 1] is -1"),
        ({"block_table": torch.tensor([[1, 2**32 + 1], [3, 0]])}, "block_table[0, 1] is 2147483647"),
        ({"block_table": torch.tensor([[1, 2]])}, "block_table has 1 rows, but seq_lens has 2 requests"),
        ({"block_table": torch.ones(2, 2)}, "block_table is float32, but must be int32 or int64"),
        ({"seq_lens": torch.tensor([49, 5])}, "seq_lens[0] is 49, but a row of block_table holds 48 tokens"),
        ({"seq_lens": torch.tensor([2, 5])}, "seq_lens[0] is 2, but the request has 3 queries"),
        ({"seq_lens": torch.tensor([20, -1]), "causal": False}, "seq_lens[1] is -1"),
        ({"query_start_loc": torch.tensor([1, 3, 4])}, "query_start_loc[0] is 1, but must be 0"),
        ({"query_start_loc": torch.tensor([0, 3, 2])}, "query_start_loc[2] is 2, but must not be below the 3"),
        ({"query_start_loc": torch.tensor([0, 3, 5])}, "query_start_loc[2] is 5, but query has 4 tokens"),
        ({"query_start_loc": torch.tensor([0, 4])}, "must be [requests + 1] = [3]"),
        ({"query": torch.ones(4, 3, 8)}, "query has 3 heads, but must have a multiple of the 2 KV heads"),
        ({"query": torch.ones(4, 4, 9)}, "query has a head size of 9, but kv_cache has 8"),
        ({"query": torch.ones(4, 4, 8).half()}, "query is float16, but must be float32, like kv_cache"),
        ({"kv_cache": torch.ones(4, 2, 8, 16)}, "block size of 8, but it must be a positive multiple of 16"),
        ({"kv_cache": torch.ones(4, 2, 16, 16).mT}, "blocks must be dense"),
        ({"kv_cache": torch.ones(1, 1, 16, 1154)}, "head size of 577, but it must be from 1 to 576"),
        ({"sliding_window": 0}, "sliding_window is 0, but must be at least 1, or None"),
        ({"softcap": 0.0}, "softcap is 0, but must be positive, or None"),
        ({"scale": torch.nan}, "scale is nan, but must be finite"),
        ({"sinks": torch.ones(2)}, "sinks has shape [2], but must be [heads] = [4]"),
    ],
)
def test_paged_attention(change, message):
    names = ("query", "kv_cache", "block_table", "query_start_loc", "seq_lens")
    arguments = dict(zip(names, PagedBatch([(3, 20), (1, 5)], 4, 2, 8, torch.float32).arguments(), strict=True))
    with refused(message):
        cpu_ops.paged_attention(**arguments | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slot_mapping": torch.tensor([0, 1, 32])}, "slot_mapping[2] is 32, but kv_cache has 32 slots"),
        ({"slot_mapping": torch.tensor([0, -2, 1])}, "slot_mapping[1] is -2"),
        (
            {"slot_mapping": torch.tensor([0, 1])},
            "key has shape [3, 2, 8], but must be [tokens, num_kv_heads, head_size] = [2, 2, 8]",
        ),
        ({"value": torch.ones(3, 2, 8).half()}, "value is float16, but must be float32, like kv_cache"),
    ],
)
def test_a_refused_write_leaves_the_cache_untouched(change, message):
    cache, key = torch.zeros(2, 2, 16, 16), torch.ones(3, 2, 8)
    with refused(message):
        cpu_ops.write_kv_cache(
            **{"key": key, "value": key, "kv_cache": cache, "slot_mapping": torch.arange(3)} | change
        )
    assert not cache.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((-1, 16, 1, 8, torch.half), "num_blocks is -1"),
        ((1, 24, 1, 8, torch.half), "block_size is 24, but must be a positive multiple of 16"),
        ((1, 16, 0, 8, torch.half), "num_kv_heads is 0"),
        ((1, 16, 1, 577, torch.half), "head_size is 577, but must be from 1 to 576"),
        ((1, 16, 1, 8, torch.int8), "dtype is torch.int8"),
    ],
)
def test_allocate_kv_cache(arguments, message):
    with refused(message):
        cpu_ops.allocate_kv_cache(*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": torch.ones(4, 3, 8)}, "for grouped heads, pass enable_gqa=True"),
        ({"query": torch.ones(3, 3, 8), "enable_gqa": True}, "query has 3 heads, but must have a multiple of the 2"),
        ({"query": torch.ones(8)}, "query has shape [8], but must be [..., length, head_size]"),
        ({"key": torch.ones(2, 5, 7)}, "key has a head size of 7, but query has 8"),
        ({"value": torch.ones(2, 4, 8)}, "value has shape [2, 4, 8], but must be key's = [2, 5, 8]"),
        ({"attn_mask": torch.ones(3, 4)}, "attn_mask has shape [3, 4], but must broadcast to [2, 3, 5]"),
        ({"attn_mask": torch.ones(3, 5).int()}, "attn_mask is int32, but must be bool, float32 or like query"),
    ],
)
def test_attention(change, message):
    with refused(message):
        cpu_ops.attention(
            **{"query": torch.ones(2, 3, 8), "key": torch.ones(2, 5, 8), "value": torch.ones(2, 5, 8)} | change
        )


def test_the_ops_say_that_they_have_no_backward():
    x = torch.ones(2, 4, 4, requires_grad=True)
    for out in (cpu_ops.linear(x, x[0]), cpu_ops.linear(x, cpu_ops.pack_weight(x[0])), cpu_ops.attention(x, x, x)):
        with refused("is for inference and has no backward"):
            out.sum().backward()


def test_the_ops_say_that_they_have_no_forward_derivative():
    x, batch = torch.ones(2, 4, 4), PagedBatch([(2, 5)], 4, 2, 4, torch.float32)
    packed, codes = cpu_ops.pack_weight(x[0]), (x[0].to(torch.int8), x[0, :, :1], None, 8, 4, 0, None, 0)
    for function in (
        lambda y: cpu_ops.linear(y, x[0]),
        lambda y: cpu_ops.linear(x, y[0]),
        lambda y: cpu_ops.linear(x, packed, residual=y),
        lambda y: ops.quantized_linear(y, *codes),
        lambda y: cpu_ops.attention(x, x, y),
        lambda y: cpu_ops.paged_attention(y, *batch.arguments()[1:]),
    ):
        with refused("has no forward-mode derivative"):
            torch.func.jvp(function, (x,), (x,))
        with forward_ad.dual_level(), refused("has no forward-mode derivative"):
            function(forward_ad.make_dual(x, x))
    _, tangent = torch.func.jvp(lambda y: y * cpu_ops.linear(x, packed), (x,), (x,))  # No tangent enters the op.
    assert torch.equal(tangent, 4 * x)
