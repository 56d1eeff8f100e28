import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cpu_ops
from cpu_ops._ops.moe import moe, pack_experts


def trained_looking(*shape):
    return (torch.randn(*shape) * 0.02).bfloat16()


def bits(tensor):
    return tensor.view(torch.int16)


@given(
    rows=st.integers(0, 9),
    half=st.sampled_from([0, 3, 32, 93]),
    depth=st.sampled_from([0, 1, 320, 799]),
    wild=st.sampled_from([0, 0.002, 1]),
    gated=st.booleans(),
)
def test_any_weight_gives_the_same_bits(isa, rows, half, depth, wild, gated):
    weight, x = trained_looking(2 * half, depth), torch.randn(rows, depth).bfloat16()
    anything = torch.randint(-(2**15), 2**15, weight.shape, dtype=torch.int16).view(torch.bfloat16)
    weight = torch.where(torch.rand(weight.shape) < wild, anything, weight)
    compressed, packed = (cpu_ops.pack_weight(weight, compress=choice) for choice in (True, False))
    assert compressed.nbytes <= packed.nbytes
    assert torch.equal(bits(compressed.unpack()), bits(weight))
    assert torch.equal(*(bits(cpu_ops.linear(x, form, gated=gated)) for form in (compressed, packed)))


def test_the_argument_goes_before_the_setting(monkeypatch):
    weight = trained_looking(256, 512)

    def share(setting, weight=weight, **options):
        monkeypatch.setenv("CPU_OPS_COMPRESS", setting)
        return cpu_ops.pack_weight(weight, **options).nbytes / weight.nbytes

    assert share("on") == share("off", compress=True) < 0.76
    assert share("off") == share("on", compress=False) == share("on", weight.half()) > 1
    with pytest.raises(ValueError, match="CPU_OPS_COMPRESS is 'yes', but takes one of: auto, on, off"):
        share("yes")
    with pytest.raises(TypeError, match="compress is 'off', but must be True, False or None"):
        share("on", compress="off")


def test_a_pickle_holds_plain_values():
    weight = trained_looking(64, 512)
    assert torch.equal(pickle.loads(pickle.dumps(cpu_ops.pack_weight(weight, compress=True))).unpack(), weight)


def test_experts_give_the_same_bits(isa, monkeypatch):
    weights = trained_looking(3, 128, 256), trained_looking(3, 256, 64)
    batch, results = (torch.randn(9, 256).bfloat16(), torch.randint(3, (9, 2)), torch.rand(9, 2)), []
    for setting in ("on", "off"):
        monkeypatch.setenv("CPU_OPS_COMPRESS", setting)
        layers = [pack_experts(weight) for weight in weights]
        assert (layers[1].weight.nbytes < weights[1].nbytes) == (setting == "on")
        results.append(moe(*batch, *layers, "silu"))
    assert torch.equal(*results)


def test_one_compiled_function_takes_weights_of_any_length():
    x, function = torch.randn(2, 512).bfloat16(), torch.compile(cpu_ops.linear, backend="aot_eager", fullgraph=True)
    for outliers in (0, 300, 600, 30000):
        weight = trained_looking(256, 512)
        weight.view(-1)[:outliers] = torch.logspace(1, 9, outliers)
        assert torch.equal(function(x, cpu_ops.pack_weight(weight, compress=True)), cpu_ops.linear(x, weight))
