"""The ops that vLLM reaches in `torch.ops._C`, some of them only on ARM or Power."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from cpu_ops._vllm_plugin.patches import missing_ops

X = torch.linspace(-4, 4, 24).view(2, 12)


@pytest.fixture(autouse=True)
def _defined():
    missing_ops.apply()


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "gelu_new": F.gelu(X, approximate="tanh"),
        "gelu_fast": F.gelu(X, approximate="tanh"),
        "gelu_quick": X / (1 + torch.exp(-1.702 * X)),
        "silu_and_mul": F.silu(X[:, :6]) * X[:, 6:],
        "gelu_and_mul": F.gelu(X[:, :6]) * X[:, 6:],
        "gelu_tanh_and_mul": F.gelu(X[:, :6], approximate="tanh") * X[:, 6:],
    }.items(),
)
def test_activations(name, expected):
    out = torch.empty_like(expected)
    getattr(torch.ops._C, name)(out, X)
    torch.testing.assert_close(out, expected)


def test_a_weight_of_zeros_is_quantised_to_zeros():
    out = torch.ones(2, 3, dtype=torch.float8_e4m3fn)
    torch.ops._C.static_scaled_fp8_quant(out, torch.zeros(2, 3), torch.zeros(1))
    assert out.float().tolist() == [[0, 0, 0], [0, 0, 0]]


def test_top_k_and_top_p():
    k, p = torch.tensor([2, 3], dtype=torch.int32), torch.tensor([0.8, 0.1])
    for name, arguments, kept in [("topk", [k], [2, 3]), ("topp", [p], [5, 1]), ("topk_topp", [k, p], [2, 1])]:
        logits = X.clone()
        getattr(torch.ops._C, f"cpu_{name}_sampling")(logits, *arguments)
        assert logits.isfinite().sum(1).tolist() == kept


AS_ANOTHER_ARCHITECTURE = """
import platform, sys, torch
import vllm._cpu_ops  # As the worker does.
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import activation as a
from vllm.v1.sample.ops import topk_topp_sampler as sampler
x = torch.randn(3, 16)
for machine in ("aarch64", "ppc64le"):
    config = VllmConfig(compilation_config=CompilationConfig(mode=0))
    config.compilation_config.custom_ops = ["all"]
    platform.machine = lambda: machine
    with set_current_vllm_config(config):
        layers = [a.SiluAndMul(), a.GeluAndMul(), a.GeluAndMul("tanh"), a.GELU(), a.GELUTanh(), a.NewGELU()]
        for layer in [*layers, a.FastGELU(), a.QuickGELU()]:
            torch.testing.assert_close(layer(x), layer.forward_native(x))
    for k, p in [(torch.tensor([1, 2, 3]), None), (None, torch.rand(3)), (torch.tensor([4, 5, 6]), torch.rand(3))]:
        expected = sampler.apply_top_k_top_p_pytorch(x.clone(), k, p)
        assert torch.equal(sampler.apply_top_k_top_p(x.clone(), k, p), expected)
    print(a.current_platform.get_cpu_architecture().name)
"""


@pytest.mark.native
def test_the_real_vllm_finds_its_ops_when_it_takes_itself_to_be_on_arm_or_power():
    command = [sys.executable, "-c", AS_ANOTHER_ARCHITECTURE]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"VLLM_LOGGING_LEVEL": "ERROR"})
    assert result.stdout.split() == ["ARM", "POWERPC"], result.stderr
