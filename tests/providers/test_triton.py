"""The Triton kernels, in Triton's interpreter, on the samples of the C++ ones."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings

import cpu_ops
from cpu_ops._testing import reference
from cpu_ops._testing.samples import PagedBatch
from tests.inductor_lowerings.tools import DecoderLayer, generated
from tests.ops import strategies, test_compile

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@pytest.fixture(autouse=True)
def _interpreted(monkeypatch):
    monkeypatch.setenv("CPU_OPS_PROVIDER", "triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert cpu_ops._providers.active() == "triton"
    with torch.no_grad():
        yield


@given(strategies.layers)
def test_linear(dtype, layer):
    x, weight, options = layer(dtype)
    expected = reference.linear(x, weight, **options)
    for form in (cpu_ops.pack_weight(weight), weight.T.contiguous().T):
        assert expected.error(cpu_ops.linear(x, form, **options)) <= 1


@settings(max_examples=4)
@given(strategies.paged_batches)
def test_paged_attention(dtype, sample):
    batch, options = sample(dtype)
    assert batch.expected(**options).error(batch.run(**options)) <= 1


def test_the_functions_reach_it_and_keep_their_errors():
    with torch.profiler.profile() as profile:
        batch = PagedBatch([(2, 9)], 2, 1, 8, torch.float32)
        cpu_ops.linear(batch.run(), torch.ones(3, 8))
    names = {event.name for event in profile.events()}
    assert {f"cpu_ops::_triton_{name}" for name in ("linear", "write_kv_cache", "paged_attention")} <= names
    batch.block_table[0, 0] = 77
    with pytest.raises(ValueError, match=r"block_table\[0, 0\] is 77"):
        batch.run()


@pytest.mark.parametrize("name", ["linear", "write_kv_cache", "paged_attention"])
def test_opcheck(name):
    arguments = test_compile.samples(torch.float32)[name][-1]
    arguments = (*arguments[:2], -1, *arguments[2:]) if name == "linear" else arguments
    results = torch.library.opcheck(getattr(torch.ops.cpu_ops, f"_triton_{name}").default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_a_model_compiles_onto_it():
    torch._dynamo.reset()
    assert generated(DecoderLayer(), torch.randn(1, 5, 64)).count("= torch.ops.cpu_ops._triton_linear") == 7


def test_it_is_refused_without_a_cpu_back_end():
    script = "import torch, cpu_ops; cpu_ops.linear(torch.ones(1, 1), torch.ones(1, 1))"
    env = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert "there is no Triton with a CPU back end; install Triton-CPU" in result.stderr
