"""A new weight format needs only its own class and an entry in the table."""

import copy
import dataclasses
import io
import pickle
import re

import pytest
import torch
import torch.nn.functional as F

import cpu_ops
from cpu_ops._runtime.library import ops, use_isa
from cpu_ops._testing import samples
from cpu_ops._weights.formats import FORMATS
from cpu_ops._weights.formats.base import Format
from tests.inductor_lowerings.tools import fused


@dataclasses.dataclass(frozen=True)
class SignFormat(Format):
    """Every element is `magnitude` or its negative. It borrows the float32 kernels, since it has none of its own."""

    number = 77
    exported_op = "linear"

    magnitude: float

    @classmethod
    def load(cls, state):
        weight = torch.where(state["positive"], state["magnitude"], -state["magnitude"])
        return cls(*weight.shape, weight.dtype, "native", state["magnitude"]), ops._pack_weight(weight)

    def save(self, data):
        return {"positive": self.unpack(data, self.dtype) > 0, "magnitude": self.magnitude}

    def rows(self, data, indices):
        return ops._unpack_rows(data, indices, self.in_features, self.dtype)

    def unpack(self, data, dtype):
        return self.rows(data, torch.arange(self.out_features)).to(dtype)

    def export(self, data):
        return (self.unpack(data, self.dtype),)

    def fusion_key(self):
        return "signs"

    def details(self):
        return {"magnitude": self.magnitude}


def signs(magnitude=0.5):
    """A packed weight, and its plain values."""
    positive = torch.rand(40, 24) > 0.5
    packed = cpu_ops.PackedWeight(*SignFormat.load({"positive": positive, "magnitude": magnitude}))
    return packed, (2.0 * positive - 1) * magnitude


@pytest.fixture(autouse=True)
def _listed(monkeypatch):
    monkeypatch.setitem(FORMATS, SignFormat.number, SignFormat)
    torch._dynamo.reset()


class Gated(torch.nn.Module):
    def __init__(self, gate, up):
        super().__init__()
        self.gate, self.up = gate, up

    def forward(self, x):
        return F.silu(cpu_ops.linear(x, self.gate)) * cpu_ops.linear(x, self.up)


def test_it_runs_unpacks_and_describes_itself():
    (packed, plain), x = signs(), torch.randn(3, 24)
    assert torch.equal(cpu_ops.linear(x, packed, activation="relu"), cpu_ops.linear(x, plain, activation="relu"))
    assert torch.equal(packed.unpack(torch.float64), plain.double())
    assert torch.equal(packed._rows(torch.tensor([39, 0])), plain[[39, 0]])
    assert repr(packed) == "PackedWeight(shape=[40, 24], dtype=torch.float32, magnitude=0.5)"
    assert packed._signature() == signs()[0]._signature() != signs(0.25)[0]._signature()


def test_it_is_pickled_in_its_own_form_and_opens_only_while_it_is_in_the_table(monkeypatch):
    x = torch.randn(3, 24)
    with use_isa("portable"):
        packed, plain = signs()
        assert list(packed.__getstate__()) == ["format", "positive", "magnitude"]
        stored = pickle.dumps(copy.deepcopy(packed))
    assert torch.equal(cpu_ops.linear(x, pickle.loads(stored)), cpu_ops.linear(x, plain))
    monkeypatch.delitem(FORMATS, SignFormat.number)
    with pytest.raises(ValueError, match="saved in format 77"):
        pickle.loads(stored)


@pytest.mark.parametrize("strict", [False, True])
def test_it_is_exported_beside_another_format(strict):
    quantized = cpu_ops.pack_quantized(**samples.quantized_weight(40, 24, bits=4, zero_points=True))
    layer, x, file = Gated(signs()[0], quantized), torch.randn(3, 24), io.BytesIO()
    torch.export.save(torch.export.export(layer, (x,), strict=strict), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert re.findall(r"cpu_ops\.(\w+)", program.code) == ["linear", "quantized_linear"]
    assert torch.equal(program(x), layer(x))


@pytest.mark.parametrize("strict", [False, True])
def test_two_exported_weights_of_one_format_stay_apart(strict):
    layer, x = Gated(signs()[0], signs()[0]), torch.randn(3, 24)
    assert torch.equal(torch.export.export(layer, (x,), strict=strict).module()(x), layer(x))


@pytest.mark.native
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_is_compiled_and_shares_a_gated_call_only_with_its_own_key(dynamic):
    x, (gate, plain) = torch.randn(3, 24), signs()
    assert fused(Gated(gate, signs()[0]), x, dynamic=dynamic) == "linear + silu + gate (packed 40, two weights)"
    graph = fused(Gated(gate, cpu_ops.pack_weight(plain)), x, dynamic=dynamic)
    assert graph == "linear + silu (packed 40)\nlinear (packed 40)\nstock: mul"


@pytest.mark.parametrize("options", samples.FORMATS.values(), ids=samples.FORMATS)
def test_quantised_rows_are_those_of_the_unpacked_weight(options):
    packed, rows = cpu_ops.pack_quantized(**samples.quantized_weight(700, 900, **options)), torch.tensor([699, 0, 300])
    assert torch.equal(packed._rows(rows), packed.unpack()[rows])
    assert repr(packed) == f"PackedWeight(shape=[700, 900], dtype=torch.bfloat16, bits={options['bits']})"
