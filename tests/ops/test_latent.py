"""Latent attention. `cpu-ops check` compares it with float64."""

import pytest
import torch

from cpu_ops._ops.latent import latent_attention
from cpu_ops._testing.latent import LatentBatch


def test_a_token_has_the_same_bits_in_prefill_and_in_decode(dtype, isa):
    batch = LatentBatch([(3, 40), (600, 600)], 4, 64, 16, dtype)
    together, options = batch.run(), {"rope_size": batch.rope_size, "scale": batch.scale}
    for token in (0, 127, 128, 599):
        row = slice(3 + token, 4 + token)
        step = batch.slot_mapping[row], batch.block_table[1:], torch.tensor([0, 1]), torch.tensor([token + 1])
        assert torch.equal(
            latent_attention(batch.query[row], batch.latent[row], batch.cache, *step, **options), together[row]
        )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("slot_mapping", r"slot_mapping\[0\] is 999"),
        ("block_table", r"block_table\[0, 0\] is 999"),
        ("seq_lens", "999"),
    ],
)
def test_a_bad_batch_is_refused_before_the_cache_changes(name, words):
    batch = LatentBatch([(5, 5)], 2, 16, 8, torch.float32)
    getattr(batch, name).view(-1)[0] = 999
    with pytest.raises(ValueError, match=f"cpu_ops.latent_attention: .*{words}"):
        batch.run()
    assert batch.cache.isnan().all()


@pytest.mark.parametrize("rope_size", [0, 24])
def test_a_latent_needs_both_of_its_parts(rope_size):
    batch = LatentBatch([(1, 5)], 2, 16, 8, torch.float32)
    with pytest.raises(ValueError, match=f"rope_size is {rope_size}, but must be from 1 to 23"):
        latent_attention(*batch.arguments(), rope_size=rope_size, scale=1)
