import pytest
import torch
from hypothesis import given

import cpu_ops
from cpu_ops._runtime.library import ops
from cpu_ops._testing.samples import PagedBatch
from tests.ops import strategies


@given(strategies.paged_batches)
def test_any_batch_matches_float64(isa, dtype, sample):
    batch, options = sample(dtype)
    assert batch.expected(**options).error(batch.run(**options)) <= 1


@pytest.mark.parametrize("head_size", [8, 40, 80, 100, 256, 512, 576])
@pytest.mark.native
def test_a_ragged_batch_is_right_and_the_same_on_any_threads(isa, dtype, head_size, set_threads):
    batch = PagedBatch([(1, 1), (1, 4097 if head_size < 100 else 600), (5, 300), (129, 129)], 14, 2, head_size, dtype)
    out = batch.run()
    assert batch.expected().error(out) <= 1
    for threads in (1, 3, 7):
        set_threads(threads)
        assert torch.equal(batch.run(), out)


@pytest.mark.parametrize("options", [{}, {"sliding_window": 150, "softcap": 4.0}])
@pytest.mark.native
def test_chunks_and_decode_give_the_bits_of_one_prefill(isa, dtype, options):
    batch = PagedBatch([(1100, 1100)], 6, 2, 64, dtype, 32)
    whole = batch.run(**options)
    for begin, end in [(0, 1), (100, 517), (1023, 1025), (1099, 1100)]:
        metadata = (batch.block_table, torch.tensor([0, end - begin]), torch.tensor([end]))
        assert torch.equal(
            cpu_ops.paged_attention(batch.query[begin:end], batch.cache, *metadata, **options), whole[begin:end]
        )


def test_unused_slots_never_reach_an_output(isa, dtype):
    batch = PagedBatch([(3, 21), (1, 130), (17, 17)], 4, 2, 24, dtype)
    with_nan = batch.run()
    batch.cache.zero_()
    batch.write()
    assert torch.equal(batch.run(), with_nan)


def test_padding_and_empty_contexts_give_zeros():
    batch = PagedBatch([(2, 9), (3, 0), (30, 4)], 2, 1, 16, torch.float32)
    batch.query = torch.cat([batch.query, torch.full((4, 2, 16), torch.nan)])
    out = batch.run(causal=False)
    assert batch.expected(causal=False).error(out[:35]) <= 1
    assert not out[2:5].any()
    assert not out[35:].any()


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_float16_scores_may_be_far_beyond_its_range(isa, softcap):
    batch = PagedBatch([(4, 200)], 2, 1, 64, torch.float16)
    batch.query *= 300
    batch.queries[0] *= 300
    batch.keys[0] *= 300
    batch.write()
    torch.testing.assert_close(
        batch.run(softcap=softcap), batch.expected(softcap=softcap).value.half(), atol=2e-3, rtol=2e-3
    )


def test_operands_may_have_any_strides(isa):
    batch = PagedBatch([(5, 40), (1, 18)], 4, 2, 16, torch.bfloat16)
    dense = batch.run()

    def scattered(x):
        return torch.stack([x, x], -1)[..., 0]

    batch.cache = torch.empty(2, len(batch.cache), 3, 16, 32, dtype=torch.bfloat16)[:, :, 1].transpose(0, 1)
    batch.keys, batch.slots = [scattered(x) for x in batch.keys], [scattered(x.int()) for x in batch.slots]
    batch.values = [x.transpose(0, 1).contiguous().transpose(0, 1) for x in batch.values]
    batch.write()
    query, cache, *metadata = batch.arguments()
    assert torch.equal(cpu_ops.paged_attention(scattered(query), cache, *map(scattered, metadata)), dense)


def test_a_slot_of_minus_one_skips_its_token(isa):
    key, cache = torch.ones(3, 2, 8), cpu_ops.allocate_kv_cache(2, 16, 2, 8, torch.float32).zero_()
    cpu_ops.write_kv_cache(key, key, cache, torch.tensor([-1, 17, -1]))
    assert cache.sum((1, 2, 3)).tolist() == [0, 2 * 2 * 8]


def test_blocks_may_lie_beyond_32_bit_offsets(isa):
    batch = PagedBatch([(2, 30)], 2, 1, 64, torch.bfloat16)
    near, skipped = batch.run(), 2**20 + 1  # Blocks of 2^11 elements, of which none is touched.
    batch.cache = ops._allocate_streamed((skipped + 3) * 4096).view(torch.bfloat16).view(-1, 1, 16, 128)
    batch.block_table += skipped
    batch.slots[0] += skipped * 16
    batch.write()
    assert torch.equal(batch.run(), near)
