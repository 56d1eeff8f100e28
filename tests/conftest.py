import contextlib
import importlib.metadata
import os

import hypothesis
import pytest
import torch

import cpu_ops
from cpu_ops._runtime import machine
from cpu_ops._runtime.library import FLOAT_DTYPES, use_isa

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile("emulated", hypothesis.settings.get_profile("seeded"), max_examples=5)

# vLLM gives each model a compile cache of its own, in which Inductor would probe the compiler again for 20 seconds.
if not machine.has_amx():  # With AMX the probe is needed, since GCC 12 cannot compile all of it.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

# Triton's kernels are compiled where Triton-CPU is installed, and interpreted with any other Triton.
_TRITON_INTERPRET = "0" if "cpu" in importlib.metadata.entry_points(group="triton.backends").names else "1"

# Triton reads TRITON_INTERPRET when it is first imported. Import it here, before Inductor does so without that setting.
with pytest.MonkeyPatch.context() as patch, contextlib.suppress(ImportError):
    patch.setenv("TRITON_INTERPRET", _TRITON_INTERPRET)
    importlib.import_module("triton")


def pytest_configure(config):
    hypothesis.settings.load_profile(config.getoption("--hypothesis-profile") or "seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=cpu_ops.available_isas())
def isa(request):
    with use_isa(request.param):
        assert cpu_ops.active_isa() == request.param
        yield request.param


@pytest.fixture(params=FLOAT_DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


@pytest.fixture
def triton_provider(monkeypatch):
    """Chooses the Triton provider, also for subprocesses."""
    pytest.importorskip("triton")
    monkeypatch.setenv("CPU_OPS_PROVIDER", "triton")
    monkeypatch.setenv("TRITON_INTERPRET", _TRITON_INTERPRET)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
