"""What users store holds plain values, and opens on any ISA and in any later release."""

import copy
import io
import pickle

import pytest
import torch

import cpu_ops
from cpu_ops._runtime.library import use_isa


class Layer(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = cpu_ops.pack_weight(weight)

    def forward(self, x):
        return cpu_ops.linear(x, self.weight, activation="relu")


def test_a_packed_weight_describes_and_returns_what_it_was_given(isa, dtype):
    weight = torch.randn(1000, 301, dtype=dtype)
    packed = cpu_ops.pack_weight(torch.nn.Parameter(weight), compress=False)
    assert (packed.shape, packed.dtype) == (weight.shape, dtype)
    assert weight.nbytes <= packed.nbytes <= weight.nbytes * 1.03
    assert torch.equal(packed.unpack(), weight)
    assert torch.equal(packed.unpack(torch.float64), weight.double())
    assert torch.equal(copy.deepcopy(packed).unpack(), weight)


def test_a_pickle_is_packed_again_for_the_isa_that_loads_it(isa, dtype):
    x, weight = torch.randn(3, 33, dtype=dtype), torch.randn(20, 33, dtype=dtype)
    with use_isa("portable"):
        stored = pickle.dumps(cpu_ops.pack_weight(weight))
    assert torch.equal(cpu_ops.linear(x, pickle.loads(stored)), cpu_ops.linear(x, weight))


def test_a_pickle_from_a_later_release_is_refused():
    with pytest.raises(ValueError, match=r"saved in format 99.*upgrade"):
        cpu_ops.pack_weight(torch.ones(1, 1)).__setstate__({"format": 99})


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_plain_values_and_public_ops(isa, strict):
    x, weight, file = torch.randn(3, 33), torch.randn(20, 33), io.BytesIO()
    with use_isa("portable"):
        torch.export.save(torch.export.export(Layer(weight), (x,), strict=strict), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert [str(node.target) for node in program.graph.nodes if "cpu_ops" in str(node.target)] == [
        "cpu_ops.linear.default"
    ]
    assert torch.equal(program.module()(x), cpu_ops.linear(x, weight, activation="relu"))
