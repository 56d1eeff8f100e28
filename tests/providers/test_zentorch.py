"""The real zentorch. Only a CPU that this machine is not, and a broken install, are faked."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from torch._inductor import config

import cpu_ops
from cpu_ops._ops.linear import ACTIVATIONS
from cpu_ops._providers import zentorch as provider
from cpu_ops._runtime import machine
from cpu_ops._testing import reference
from tests.inductor_lowerings.tools import DecoderLayer, fused, generated

pytestmark = pytest.mark.skipif("avx2" not in cpu_ops.available_isas(), reason="zentorch needs AVX2")


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    monkeypatch.setenv("CPU_OPS_PROVIDER", "zentorch")
    provider._safe_dtypes.cache_clear()
    with torch.no_grad():
        yield
    provider._safe_dtypes.cache_clear()


def calls(function):
    with torch.profiler.profile() as profile:
        function()
    return {event.name.split("::")[1] for event in profile.events() if event.name.startswith(("zentorch", "cpu_ops"))}


def kernel(dtype=torch.float32, shape=(40, 24)):
    weight = cpu_ops.pack_weight(torch.randn(shape, dtype=dtype))
    names = calls(lambda: cpu_ops.linear(torch.randn(3, shape[1], dtype=dtype), weight))
    return "zentorch" if "zentorch_linear_unary" in names else "native"


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_every_epilogue_is_right(activation, gated):
    for shape, columns, scale, extras in [
        ((33,), 70, 1, 0),
        ((2, 5, 96), 2, 1, 1),
        ((70, 1), 130, 0.2, 1),
        ((0, 8), 4, 2, 1),
    ]:
        x, weight = torch.randn(*shape, 2)[..., 0], torch.randn(columns, shape[-1]) / 4
        options = {"activation": activation, "gated": gated, "out_scale": scale}
        if extras:
            options |= {"bias": torch.randn(columns), "residual": torch.randn(*shape[:-1], columns // (1 + gated))}
        expected = reference.linear(x, weight, **options).value.float()
        torch.testing.assert_close(cpu_ops.linear(x, cpu_ops.pack_weight(weight), **options), expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_every_epilogue_is_right_in_bfloat16(activation, gated):
    """zentorch rounds between the steps of an epilogue, so the bound is on the whole error."""
    if kernel(torch.bfloat16) != "zentorch":
        pytest.skip("zentorch takes bfloat16 only on Zen with AVX-512")
    for rows, depth, columns, scale in [(1, 33, 70, 1), (10, 96, 22, 1), (70, 1, 130, 0.2), (5, 961, 322, 0.2)]:
        x, weight = torch.randn(rows, depth).bfloat16(), (torch.randn(columns, depth) / 4).bfloat16()
        options = {"activation": activation, "gated": gated, "out_scale": scale}
        options |= {"bias": torch.randn(columns).bfloat16()}
        for residual in (None, torch.randn(rows, columns // (1 + gated)).bfloat16()):
            exact = reference.linear(x, weight, residual=residual, **options).value
            actual = cpu_ops.linear(x, cpu_ops.pack_weight(weight), residual=residual, **options)
            assert (actual - exact).norm() <= torch.finfo(torch.bfloat16).eps * exact.norm()


def test_its_fused_forms_are_used():
    x, weight = torch.randn(3, 24), cpu_ops.pack_weight(torch.randn(24, 24))
    assert "zentorch_linear_unary_binary" in calls(lambda: cpu_ops.linear(x, weight, activation="relu", residual=x))
    assert "zentorch_linear_binary_binary" in calls(lambda: cpu_ops.linear(x, weight, out_scale=0.5, residual=x))


def test_opcheck():
    weight, x = cpu_ops.pack_weight(torch.randn(20, 9)), torch.randn(2, 3, 9)
    for rest in ((), (torch.randn(20), 2, True, 0.5, torch.randn(2, 3, 10))):
        results = torch.library.opcheck(torch.ops.cpu_ops._zentorch_linear.default, (x, weight._data, 20, *rest))
        assert set(results.values()) == {"SUCCESS"}


def test_a_packed_weight_keeps_its_values_and_moves_between_providers(monkeypatch):
    weight, x = torch.randn(70, 33), torch.randn(3, 33)
    packed = cpu_ops.pack_weight(weight)
    assert torch.equal(copy.deepcopy(packed).unpack(), weight)
    monkeypatch.setenv("CPU_OPS_PROVIDER", "native")
    assert torch.equal(cpu_ops.linear(x, pickle.loads(pickle.dumps(packed))), cpu_ops.linear(x, weight))


def test_bad_input_never_reaches_it():
    weight = cpu_ops.pack_weight(torch.randn(40, 24))
    with pytest.raises(ValueError, match=r"x has shape \[3, 23\], but must be \[..., 24\]"):
        cpu_ops.linear(torch.randn(3, 23), weight)
    with pytest.raises(ValueError, match="x is bfloat16, but must be float32"):
        cpu_ops.linear(torch.randn(3, 24).bfloat16(), weight)


def test_what_is_unfit_or_unsafe_runs_on_our_kernels():
    assert [kernel(), kernel(torch.float16), kernel(shape=(0, 24))] == ["zentorch", "native", "native"]
    takes_bfloat16 = machine.is_zen_with_avx512() and torch.ops.zentorch.zentorch_is_bf16_supported()
    assert (kernel(torch.bfloat16) == "zentorch") == takes_bfloat16


@pytest.mark.parametrize(
    "cpuinfo",
    ["AuthenticAMD avx2 avx512f avx512_bf16", "AuthenticAMD avx2", "GenuineIntel avx512f"],
    ids=["Zen 4 or 5", "Zen 3", "Xeon"],
)
def test_it_runs_only_when_asked_for_by_name(cpuinfo, monkeypatch, tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(cpuinfo)
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    assert machine.is_zen_with_avx512() == ("AMD avx2 avx512f" in cpuinfo)
    assert [kernel(), kernel(torch.float16)] == ["zentorch", "native"]
    for setting in ("auto", "", "native"):
        monkeypatch.setenv("CPU_OPS_PROVIDER", setting)
        assert [kernel(), kernel(torch.bfloat16), kernel(torch.float16)] == ["native"] * 3


@pytest.mark.parametrize("fault", ["wrong numbers", "lacks the op"])
def test_a_faulty_one_is_refused(fault, monkeypatch):
    if fault == "wrong numbers":
        monkeypatch.setattr(provider, "_pack", lambda weight, _: weight.flip(0))
    else:
        monkeypatch.setattr(provider, "_NEEDED", ("zentorch_linear_of_the_future",))
    with pytest.raises(ValueError, match=f"CPU_OPS_PROVIDER is 'zentorch', which does not work here .*{fault}"):
        kernel()


SCRIPT = """
import torch, cpu_ops
for _ in range(8):  # Each weight takes the address of the one before.
    x, weight = torch.randn(40, 96), torch.randn(80, 96)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(cpu_ops.linear(x, cpu_ops.pack_weight(weight)), x @ weight.T, atol=1e-4, rtol=0)
print(sorted({event.name for event in profile.events() if event.name.startswith("zentorch::")}))
"""


def test_a_broken_install_is_refused(tmp_path):
    (tmp_path / "zentorch.py").write_text("raise OSError('undefined symbol')")
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, cwd=tmp_path)
    assert "which does not work here (OSError('undefined symbol'))" in result.stderr.splitlines()[-1]


def test_it_is_right_without_prepacking(monkeypatch):
    monkeypatch.setenv("VLLM_ZENTORCH_WEIGHT_PREPACK", "0")
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.stdout == "['zentorch::zentorch_linear_unary']\n", result.stderr


def test_forcing_it_where_it_is_not_installed_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "zentorch", None)
    with pytest.raises(ValueError, match="needs an x86 CPU with AVX2 and the `zen` extra"):
        kernel()


def test_it_is_replayed_with_no_return_to_python():
    layer, x = cpu_ops.prepack(DecoderLayer(scale=0.22)), torch.randn(2, 7, 64)
    compiled = torch.compile(layer, backend="cpu_ops", mode="reduce-overhead")
    results = [compiled(x * i) for i in (1, 2, 3, 1)]
    assert torch.equal(results[3], results[0])
    names = calls(lambda: compiled(x))
    assert {"_replay", "zentorch_linear_unary", "zentorch_linear_binary_binary"} <= names
    assert not {"torch_call", "_zentorch_linear_out"} & names


@pytest.mark.parametrize("frozen", [False, True])
def test_prepacked_and_frozen_models_compile_onto_it(frozen):
    layer, x = DecoderLayer(scale=0.22) if frozen else cpu_ops.prepack(DecoderLayer(scale=0.22)), torch.randn(2, 7, 64)
    with config.patch(freezing=frozen):
        graph = fused(layer, x)
        torch._dynamo.reset()
        assert generated(layer, x).count("torch.ops.cpu_ops._zentorch_linear_out.default(") == (4 if frozen else 6)
    assert_expected_inline(
        graph[graph.index("attention") :],
        """\
attention (4/2 heads, mask None)
linear + scale + residual (packed 64) on zentorch
stock: add mean mul pow rsqrt
linear + silu + gate (packed 88, two weights) on zentorch
linear + scale + residual (packed 64) on zentorch""",
    )
