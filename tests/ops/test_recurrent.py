"""The causal convolution, Mamba2 and the gated delta rule. `cpu-ops check` compares them with float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpu_ops._testing.recurrent import Convolution, Scan, batch_of

KINDS = ["causal_conv", "mamba2", "gated_delta_rule"]


def layer_of(kind, dtype=torch.float32):
    return Convolution(70, 4, dtype) if kind == "causal_conv" else Scan(kind, 4, 2, 18, 41, dtype)


@pytest.mark.parametrize("kind", KINDS)
@given(steps=st.lists(st.tuples(*[st.integers(0, 20)] * 3), min_size=1, max_size=4))
def test_a_request_has_the_same_bits_in_any_crowd_and_any_chunks(kind, dtype, steps):
    layer, steps = layer_of(kind, dtype), [*steps, (1, 1, 1)]
    requests = [layer.tokens(sum(counts)) for counts in zip(*steps, strict=True)]
    for request, out in zip(requests, layer.run_in_steps(requests, steps), strict=True):
        assert torch.equal(out, layer.run_in_steps([request], [[len(out)]])[0])


@pytest.mark.parametrize("rule", KINDS[1:])
@pytest.mark.parametrize(("key_size", "value_size"), [(128, 64), (128, 128), (512, 8)])
def test_long_requests_of_real_sizes_are_right(rule, key_size, value_size, isa):
    layer = Scan(rule, 2, 1, key_size, value_size, torch.float32)
    tokens = layer.tokens(200)
    tokens["time"][::50] = torch.tensor([[-120.0], [-20], [30], [1000]])  # Softplus at both ends of its range.
    assert layer.expected(tokens).error(layer.run_in_steps([tokens], [[200]])[0]) <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_pages_of_requests_with_tokens_are_touched_and_padding_gets_zeros(kind):
    layer = layer_of(kind)
    state = layer.stale_pages(3)
    out = layer.run(layer.tokens(7), state, batch_of([0, 5, 0], [0, 0, 9], [0, 1, -1]))
    assert state.isnan().all(1).tolist() == state.isnan().any(1).tolist() == [True, False, True]
    assert out[:5].all()
    assert not out[5:].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (([2, 3], [0, 0], [0, 2]), r"pages\[1\] is 2, but state has 2 pages"),
        (([2, 3], [0, 0], [0, -1]), r"pages\[1\] is -1"),
        (([2, 4], [0, 0], [0, 1]), r"query_start_loc\[2\] is 6, but the batch has 5 tokens"),
        (([2, 3], [0, -1], [0, 1]), r"seq_lens\[1\] is 2, but the request has 3 tokens"),
        (([2, 3], [0, 0], [0]), r"pages has shape \[1\], but must be \[requests\]"),
    ],
)
def test_a_bad_batch_is_refused_before_any_state_changes(kind, batch, words):
    layer = layer_of(kind)
    state = layer.stale_pages(2)
    with pytest.raises(ValueError, match=f"cpu_ops.{kind}: {words}"):
        layer.run(layer.tokens(5), state, batch_of(*batch))
    assert state.isnan().all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_of_another_size_or_dtype_is_refused(kind):
    layer, batch = layer_of(kind), batch_of([1], [0], [0])
    with pytest.raises(ValueError, match=r"state has shape \[2, \d+\], but must be"):
        layer.run(layer.tokens(1), layer.stale_pages(2)[:, 1:], batch)
    with pytest.raises(ValueError, match="state is bfloat16, but must be float32"):
        layer.run(layer.tokens(1), layer.stale_pages(2).bfloat16(), batch)


def test_a_state_that_would_grow_and_an_odd_key_are_refused():
    layer = layer_of("mamba2")
    layer.decay_rate[3] = 0.5
    with pytest.raises(ValueError, match=r"decay_rate\[3\] is 0.5, but must not be positive"):
        layer.run_in_steps([layer.tokens(1)], [[1]])
    layer = Scan("gated_delta_rule", 2, 1, 7, 8, torch.float32)
    with pytest.raises(ValueError, match="key has a size of 7, but it must be even"):
        layer.run_in_steps([layer.tokens(1)], [[1]])
