import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import cpu_ops
from tests.inductor_lowerings.tools import DecoderLayer
from tests.optimize.tools import is_replayed


def replayed(function, **options):
    return torch.compile(function, backend="cpu_ops", mode="reduce-overhead", **options)


def test_it_gives_the_bits_of_the_default_mode_and_sees_new_weights():
    layer = cpu_ops.prepack(DecoderLayer())
    usual, fast = torch.compile(lambda x: layer(x), backend="cpu_ops", dynamic=True), replayed(layer, dynamic=True)
    inputs = [torch.randn(2, length, 64) for length in (7, 5) * 4]
    assert all(map(torch.equal, list(map(fast, inputs)), map(usual, inputs)))
    assert is_replayed(fast, inputs[0])

    def run(x):
        with torch.no_grad():
            return fast(x)

    with ThreadPoolExecutor(3) as pool:
        others = [torch.randn(2, length, 64) for length in (3, 4, 6) * 6]
        assert all(map(torch.equal, pool.map(run, others), map(usual, others)))
    for weight in (layer.down.weight, layer.norms[0].weight):
        weight.mul_(2)
        assert all(map(torch.equal, map(fast, inputs), map(usual, inputs)))


def test_writes_aliases_strides_and_random_numbers_are_as_usual():
    def step(total, x):
        total.add_(x.sum(0))
        y = (x * 2).T
        return y, y[1:], x[0], torch.rand(9)

    fast, totals, draws = replayed(step), torch.zeros(2, 4), set()
    ours, theirs = totals[0], totals[1]
    for _ in range(5):
        x = torch.randn(5, 9)[1:, 1::2]
        *actual, draw = fast(ours, x)
        torch.testing.assert_close([*actual, ours], [*step(theirs, x)[:3], theirs], check_stride=True)
        assert (actual[1].data_ptr(), actual[2].data_ptr()) == (actual[0][1:].data_ptr(), x.data_ptr())
        draws.add(draw.sum().item())
    assert len(draws) == 5
    assert is_replayed(fast, ours, x)


def test_an_index_out_of_range_is_an_error_in_a_replay_too():
    fast = replayed(nn.Embedding(5, 4))
    for _ in range(3):
        expected = fast(torch.tensor([1, 4]))
    with pytest.raises(RuntimeError, match="index out of bounds"):
        fast(torch.tensor([1, 5]))
    assert torch.equal(fast(torch.tensor([1, 4])), expected)


def test_a_graph_that_cannot_be_recorded_runs_as_usual():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = replayed(lambda x: x[x > 0] * 2, fullgraph=True)
        for x in torch.randn(4, 9):
            assert torch.equal(fast(x), x[x > 0] * 2)
        assert not is_replayed(fast, x)


def test_a_recording_does_not_keep_a_models_weights():
    fast, layer = replayed(lambda layer, x: layer(x)), nn.Linear(8, 8)
    for _ in range(3):
        fast(layer, torch.ones(2, 8))
    assert is_replayed(fast, layer, torch.ones(2, 8))
    storage = weakref.ref(layer.weight.untyped_storage())
    del layer
    gc.collect()
    assert storage() is None


def test_gradients_are_still_given():
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    with torch.enable_grad():
        for _ in range(3):
            actual, expected = (torch.autograd.grad(f(x).sum(), layer.weight) for f in (replayed(layer), layer))
            torch.testing.assert_close(actual, expected)
