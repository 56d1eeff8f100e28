"""Modules of a user's own, and `explain`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cpu_ops
from cpu_ops._optimize import regions
from tests.inductor_lowerings.tools import DecoderLayer
from tests.optimize.tools import assert_close, graphs, is_replayed


def check(plain, model, *shapes):
    for shape in shapes:
        for _ in range(4):
            x = torch.randn(shape)
            actual = model(x)
            assert not actual.requires_grad
            assert_close(actual, plain(x).detach())
    return x


def test_a_module_without_blocks_is_compiled_whole():
    plain = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Dropout(), nn.Linear(96, 8))
    model, before = cpu_ops.optimize(copy.deepcopy(plain)), graphs()
    x = check(plain.eval(), model, (3, 64), (5, 64), (70, 64), (9, 64))
    assert graphs() - before == 2  # For the first size, and then for any.
    assert is_replayed(model, x)
    assert cpu_ops.explain(model, x).our_matmuls == 2


def test_a_repeated_block_is_compiled_once():
    plain = nn.Sequential(*(DecoderLayer() for _ in range(4)), nn.Linear(64, 8)).eval()
    model, before = cpu_ops.optimize(copy.deepcopy(plain)), graphs()
    x = check(plain, model, (2, 7, 64))
    assert graphs() - before == 1
    assert is_replayed(model, x)
    assert not cpu_ops.explain(model, x).misses


@pytest.mark.slow
def test_torchs_own_transformer():
    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), 3).eval()
    model = cpu_ops.optimize(copy.deepcopy(plain))
    assert not cpu_ops.explain(model, check(plain, model, (2, 7, 64))).misses


class Branches(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_what_cannot_be_compiled_warns_once_and_stays_right():
    plain = Branches(8, 4)
    model = cpu_ops.optimize(copy.deepcopy(plain))
    with pytest.warns(UserWarning, match="Branches runs uncompiled from now on: Data-dependent branching") as caught:
        check(plain, model, (3, 8), (4, 8))
    assert len(caught) == 1


def test_too_many_graphs_give_a_warning(monkeypatch):
    monkeypatch.setattr(regions, "_MOST_GRAPHS", 1)
    plain = nn.Linear(8, 4)
    with pytest.warns(UserWarning, match="more than 1 graphs"):
        check(plain, cpu_ops.optimize(copy.deepcopy(plain)), (3, 8), (2, 3, 8))


def test_a_bad_input_raises_the_models_error_and_costs_no_speed():
    plain = nn.Sequential(nn.Linear(8, 4), nn.Unflatten(0, (3, 1)))
    model = cpu_ops.optimize(copy.deepcopy(plain))
    with pytest.raises(RuntimeError, match="unflatten: Provided sizes"):
        model(torch.randn(5, 8))
    assert is_replayed(model, check(plain, model, (3, 8)))


def test_bad_arguments_are_refused_before_anything_changes():
    with pytest.raises(TypeError, match="model is a str"):
        cpu_ops.optimize("gpt2")
    with pytest.raises(ValueError, match=r"cpu_ops\.optimize: quantize is 'int3'"):
        cpu_ops.optimize(nn.Linear(2, 2), quantize="int3")
    with pytest.raises(ValueError, match="weight is on meta"):
        cpu_ops.optimize(nn.Linear(2, 2, device="meta"))


def test_an_optimised_model_can_be_exported():
    plain, x = nn.Sequential(DecoderLayer(), DecoderLayer()), torch.randn(2, 7, 64)
    program = torch.export.export(cpu_ops.optimize(copy.deepcopy(plain)), (x,))
    with torch.no_grad():
        assert_close(program.module()(x), plain(x))


def test_explain_gives_a_reason_for_each_matmul_that_is_not_ours():
    packed, plain = cpu_ops.prepack(nn.Linear(8, 8)), nn.Linear(8, 8)
    compiled = torch.compile(lambda x: (F.conv1d(x, x[..., :3]), x @ x.mT, x @ x[0].T), backend="cpu_ops")

    @torch.no_grad()
    def function(x, *, scale):
        x.double() @ x[0].double().T
        compiled(plain(packed(x)))
        return scale

    report = cpu_ops.explain(function, torch.randn(2, 4, 8), scale=3)
    assert (report.result, report.our_matmuls, report.matmuls) == (3, 2, 6)
    assert 0 < report.our_seconds < report.seconds < report.compile_seconds
    assert {miss.op: miss.reason.partition(",")[0] for miss in report.misses} == {
        "aten::mm": "it is in double",
        "aten::addmm": "it runs uncompiled",
        "aten::convolution": "it is a convolution",
        "aten::bmm": "each entry of its batch has a matrix of its own",
    }
    assert "cpu-ops ran 2 of 6 matmuls" in str(report)
    assert "1 x aten::addmm on [8, 8] and [8, 8]: it runs uncompiled, and is not prepacked" in str(report)


class Decorated(nn.Linear):
    forward = (lambda inner: lambda self, x: inner(self, x))(nn.Linear.forward)


@pytest.mark.parametrize("kind", [nn.Linear, Decorated])
def test_a_pickle_opens_again_and_again_whatever_forward_is_called(kind):
    plain, x = kind(8, 8), torch.randn(2, 8)
    model = cpu_ops.optimize(copy.deepcopy(plain))
    for _ in range(2):
        model = pickle.loads(pickle.dumps(model))
        assert_close(model(x).detach(), plain(x).detach())
