"""A prepacked module behaves as it did before."""

import copy
import ctypes
import io
import multiprocessing
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cpu_ops
from cpu_ops._runtime.library import use_isa


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.hidden, self.head = nn.Embedding(50, 24), nn.Linear(24, 24), nn.Linear(24, 50, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.hidden(self.embedding(tokens)))


TOKENS = torch.tensor([[3, 49, 0]])


@pytest.fixture
def models():
    plain = Tied()
    with torch.no_grad():
        yield plain, cpu_ops.prepack(copy.deepcopy(plain))


def assert_same(plain, packed):
    """Also that nothing is unpacked but the embedding's rows."""
    with torch.profiler.profile() as profile:
        actual = packed(TOKENS)
    ours = [event.name for event in profile.events() if event.name.startswith("cpu_ops")]
    assert ours == ["cpu_ops::_unpack_rows", "cpu_ops::_linear", "cpu_ops::_linear"]
    assert packed.head.weight is packed.embedding.weight
    hidden = cpu_ops.linear(plain.embedding(TOKENS), plain.hidden.weight, plain.hidden.bias)
    assert torch.equal(actual, cpu_ops.linear(hidden, plain.head.weight))


def test_it_runs_on_packed_weights_and_packing_twice_is_harmless(models):
    plain, packed = models
    assert_same(plain, cpu_ops.prepack(packed))
    with torch.inference_mode():
        assert_same(plain, packed)
        assert_same(plain, cpu_ops.prepack(copy.deepcopy(plain)))


def test_the_plain_weight_is_freed():
    layer = nn.Linear(24, 40)
    plain = weakref.ref(layer.weight)
    cpu_ops.prepack(layer)
    assert plain() is None


def test_the_weight_passes_for_the_plain_one(models):
    plain, weight = (model.hidden.weight for model in models)
    assert isinstance(weight, nn.Parameter)
    assert (weight.shape, weight.dtype, weight.device) == (plain.shape, plain.dtype, plain.device)
    for use in (torch.sum, torch.clone, lambda w: w.T[3], lambda w: plain @ w.data, lambda w: F.linear(w, w)):
        assert torch.equal(use(weight), use(plain))
    assert weight.tolist() == plain.tolist()


def test_writes_are_kept(models):
    for weight in (model.head.weight for model in models):
        weight.mul_(2).data.add_(1)
        weight.data = weight.flip(0)
        weight[3, :5] = 0
        torch.neg(weight.clone(), out=weight.detach())
    assert_same(*models)


def test_a_state_dict_is_plain_whole_and_still_tied(models):
    plain, packed = models
    state = packed.state_dict()
    assert list(state) == list(plain.state_dict())
    assert all(type(state[key]) is torch.Tensor and torch.equal(state[key], x) for key, x in plain.state_dict().items())
    assert state["head.weight"] is state["embedding.weight"]
    packed.load_state_dict((other := Tied()).state_dict())
    assert_same(other, packed)
    assert torch.equal(packed.state_dict()["head.weight"], other.head.weight)


def test_a_deep_copy_is_packed_and_independent(models):
    plain, packed = models
    twin = copy.deepcopy(packed)
    packed.hidden.weight.zero_()
    assert_same(plain, twin)


def test_converting_keeps_it_packed_where_it_can_be(models):
    plain, packed = models
    assert_same(plain.to("cpu"), packed.to("cpu"))
    assert_same(plain.bfloat16(), packed.bfloat16())
    assert torch.equal(packed.double()(TOKENS), plain.double()(TOKENS))


@pytest.mark.parametrize("decompose", [False, True])
def test_pickles_and_exported_programs_hold_plain_values(models, decompose):
    plain, pickled, exported = models[0], io.BytesIO(), io.BytesIO()
    with use_isa("portable"):
        packed = cpu_ops.prepack(copy.deepcopy(plain))
        torch.save(packed, pickled)
        program = torch.export.export(packed, (TOKENS,))
        torch.export.save(program.run_decompositions() if decompose else program, exported)
    assert "cpu_ops" not in torch.export.load(io.BytesIO(exported.getvalue())).graph_module.code
    assert b"PackedTensor" not in pickled.getvalue() + exported.getvalue()
    assert_same(plain, cpu_ops.prepack(torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)))
    assert torch.equal(torch.export.load(io.BytesIO(exported.getvalue())).module()(TOKENS), plain(TOKENS))


def test_gradients_flow_through_it_with_a_warning():
    layer, x = cpu_ops.prepack(nn.Linear(24, 40)), torch.randn(3, 24, requires_grad=True)
    with pytest.warns(UserWarning, match="unpacked on every call"):
        layer(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(3, 24))


def test_autocast_gets_its_dtype(models):
    with torch.autocast("cpu"):
        expected, actual = (model(TOKENS) for model in models)
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0.02)


def test_layers_that_cannot_use_a_packed_weight_stay_plain():
    class Custom(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    layers = nn.ModuleList(
        [Custom(4, 4), nn.Linear(4, 4).double(), nn.Linear(4, 4, device="meta"), nn.MultiheadAttention(4, 2)]
    )
    assert {type(parameter) for parameter in cpu_ops.prepack(layers).parameters()} == {nn.Parameter}
    with pytest.raises(TypeError, match="module is a Tensor"):
        cpu_ops.prepack(torch.ones(2, 2))


def ops_of(layer):
    with torch.profiler.profile() as profile:
        layer(torch.ones(2, 24))
    return [event.name.removeprefix("cpu_ops::") for event in profile.events() if event.name.startswith("cpu_ops")]


@pytest.fixture
def layer():
    with torch.no_grad():
        yield cpu_ops.prepack(nn.Linear(24, 40))


def test_it_runs_packed_beside_a_state_dict_and_frees_the_plain_copy_after_it(layer):
    state = layer.state_dict()
    memory = weakref.ref(state["weight"].untyped_storage())
    assert ops_of(layer) == ["_linear"]
    torch.save(state, io.BytesIO())
    state["weight"].mul_(2)
    assert [ops_of(layer), ops_of(layer)] == [["_pack_weight", "_linear"], ["_linear"]]
    del state
    assert ops_of(layer) == ["_linear"]
    assert memory() is None


def test_it_runs_plain_with_the_same_bits_only_while_a_writer_may_exist(layer):
    x = torch.randn(3, 24)
    expected, array = layer(x), layer.weight.numpy()
    assert ops_of(layer) == ["linear"]
    assert torch.equal(layer(x), expected)
    del array
    assert [ops_of(layer), ops_of(layer)] == [["_pack_weight", "_linear"], ["_linear"]]


def test_an_address_stays_valid_until_it_is_prepacked_again(layer):
    with pytest.warns(UserWarning, match="stay unpacked"):
        address = layer.weight.data_ptr()
    assert ops_of(layer) == ["linear"]
    ctypes.memset(address, 0, layer.weight.nbytes)
    assert torch.equal(layer(torch.ones(24)), layer.bias)
    assert ops_of(cpu_ops.prepack(layer)) == ["_linear"]


@pytest.mark.native
def test_a_write_by_another_process_to_shared_memory_is_seen(layer):
    layer.share_memory()(torch.ones(24))
    child = multiprocessing.get_context("fork").Process(target=layer.weight.zero_)
    child.start()
    child.join()
    assert torch.equal(layer(torch.ones(24)), layer.bias)


@pytest.mark.native
def test_threads_may_run_it_while_others_read_its_weight(layer):
    x = torch.randn(3, 24)
    expected = layer(x)

    @torch.no_grad()
    def work(i):
        alias = [None, layer.state_dict, layer.weight.numpy, layer.weight.t][i % 4]
        return alias and alias(), layer(x)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda i: torch.equal(work(i)[1], expected), range(400)))


def test_a_compiled_write_to_a_view_is_an_error_and_changes_nothing(layer):
    before = layer.weight.clone()
    with pytest.raises(RuntimeError, match="cannot mutate"):
        torch.compile(lambda: layer.weight[0].zero_().sum(), backend="aot_eager")()
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("view", [lambda x: x[1], lambda x: x.data.T[:, 1], lambda x: x.split(1)[1]])
def test_a_write_to_a_view_that_a_compiled_function_returned_lands(layer, view):
    torch._dynamo.reset()
    torch.compile(lambda: view(layer.weight), backend="aot_eager")().zero_()
    assert layer(torch.ones(24))[1] == layer.bias[1]


def test_a_write_to_an_array_that_was_assigned_lands(layer):
    array = torch.ones(40, 24).numpy().copy()
    layer.weight.data = torch.from_numpy(array)
    layer(torch.ones(24))
    array[:] = 0
    assert torch.equal(layer(torch.ones(24)), layer.bias)


def test_a_compiled_layer_that_needs_gradients_warns():
    torch._dynamo.reset()
    with pytest.warns(UserWarning, match="unpacked on every call; use torch.inference_mode"):
        torch.compile(cpu_ops.prepack(nn.Linear(8, 8)), backend="aot_eager", fullgraph=True)(torch.ones(2, 8))


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_an_empty_weight_has_a_state_dict_and_takes_writes(shape):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(torch.ones(shape))
    cpu_ops.prepack(layer).load_state_dict(layer.state_dict())
    assert torch.equal(layer(torch.ones(2, shape[1])), torch.zeros(2, shape[0]))
