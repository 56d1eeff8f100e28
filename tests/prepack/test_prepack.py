"""A prepacked module behaves as it did before."""

import copy
import io
import weakref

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
