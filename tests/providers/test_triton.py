"""The Triton kernels on the samples of the C++ ones: compiled if Triton-CPU is installed, and otherwise interpreted."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings

import cpu_ops
from cpu_ops._providers import triton as provider
from cpu_ops._testing import reference
from cpu_ops._testing.samples import PagedBatch
from tests.inductor_lowerings.tools import DecoderLayer, generated
from tests.ops import strategies, test_compile

triton = pytest.importorskip("triton")
HAS_COMPILER = "cpu" in triton.backends.backends
needs_compiler = pytest.mark.skipif(not HAS_COMPILER, reason="needs Triton-CPU")


@pytest.fixture(autouse=True)
def _chosen(triton_provider):
    assert cpu_ops._providers.active() == "triton"
    with torch.no_grad():
        yield


@given(strategies.layers)
def test_linear(dtype, layer):
    x, weight, options = layer(dtype)
    expected = reference.linear(x, weight, **options)
    for form in (cpu_ops.pack_weight(weight), weight.T.contiguous().T):
        assert expected.error(cpu_ops.linear(x, form, **options)) <= 1


@settings(max_examples=15 if HAS_COMPILER else 4)
@given(strategies.paged_batches)
def test_paged_attention(dtype, sample):
    batch, options = sample(dtype)
    assert batch.expected(**options).error(batch.run(**options)) <= 1


@pytest.mark.parametrize("rows", [1, 5])
def test_the_compilers_blocks_cover_every_edge(monkeypatch, rows):
    """The interpreter has larger blocks of its own, so this is the only test of these where there is no compiler."""
    kernels, _ = provider._load()
    monkeypatch.setattr(provider, "_load", lambda: (kernels, provider._COMPILED))
    x, weight = torch.randn(rows, 19), torch.randn(35, 19)
    assert reference.linear(x, weight).error(cpu_ops.linear(x, weight)) <= 1
    batch = PagedBatch([(rows, 21), (0, 3)], 6, 2, 24, torch.float32)
    assert batch.expected(sliding_window=11).error(batch.run(sliding_window=11)) <= 1


@needs_compiler
def test_a_kernel_is_compiled_once_for_all_sizes_and_addresses(monkeypatch):
    """A server would otherwise stall in the middle of its work."""
    kernels, _ = provider._load()
    for kernel in (kernels.linear, kernels.paged_attention):
        kernel.device_caches.clear()
    compiled = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda src, **_: compiled.append(src.name))
    for size in (1, 2, 16, 17):
        cpu_ops.linear(torch.ones(size + 1, size), torch.ones(size + 1, size)[1:])
        PagedBatch([(size, 16 * size - 1)], size, 1, 16, torch.float32).run(sliding_window=size)
    assert compiled == ["linear", "paged_attention"]


# The sizes are such that torch would split each conversion among its threads. NumPy compares, since torch would hang.
AFTER_A_FORK = """
import os, signal, torch, cpu_ops
from cpu_ops._testing.samples import PagedBatch
torch.set_num_threads(2)
x, weight = torch.randn(300, 128).half(), torch.randn(128, 128).half()
batch = PagedBatch([(150, 150)], 2, 2, 128, torch.float16)
def results():
    batch.write()
    return [y.numpy().tobytes() for y in (cpu_ops.linear(x, weight), batch.run())]
before = results()
if os.fork():
    os._exit(os.wait()[1] != 0)
signal.alarm(60)
os._exit(results() != before)
"""


def test_it_finishes_after_a_fork():
    subprocess.run([sys.executable, "-c", AFTER_A_FORK], check=True)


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


@pytest.mark.skipif(HAS_COMPILER, reason="needs a Triton without a CPU back end")
def test_it_is_refused_without_a_cpu_back_end():
    script = "import torch, cpu_ops; cpu_ops.linear(torch.ones(1, 1), torch.ones(1, 1))"
    env = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert "there is no Triton with a CPU back end; install Triton-CPU" in result.stderr


def test_it_is_refused_where_triton_has_chosen_a_gpu(monkeypatch):
    gpu_driver = SimpleNamespace(get_current_target=lambda: SimpleNamespace(backend="cuda"))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setitem(triton.backends.backends, "cpu", None)
    monkeypatch.setattr(triton.runtime.driver, "_active", gpu_driver)
    with pytest.raises(ValueError, match="has chosen its back end 'cuda'; set TRITON_DEFAULT_BACKEND=cpu"):
        provider._blocks_for_installed_triton()
