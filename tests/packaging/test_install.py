"""The wheel as users get it: built from the repository, and run outside it with nothing but its dependencies."""

import sys
import zipfile

import pytest

from tests.packaging.commands import ROOT, run


def test_one_wheel_serves_every_python_and_holds_only_the_package(wheel):
    assert "-py3-none-" in wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    assert "cpu_ops/libcpu_ops.so" in names
    assert all(name.startswith(("cpu_ops/", "inductor_lowerings/", "cpu_ops-")) for name in names)


def test_the_wheel_runs_on_the_oldest_torch_without_vllm(wheel, tmp_path):
    environment = ROOT / "build/oldest-torch"
    if not (environment / "bin/pip").exists():
        run(sys.executable, "-m", "venv", environment)
    run(environment / "bin/pip", "install", "--quiet", "torch==2.13.0", "gguf", "rich")
    run(environment / "bin/pip", "install", "--quiet", "--force-reinstall", "--no-deps", wheel)
    assert run(environment / "bin/cpu-ops", "check", cwd=tmp_path).stdout.endswith(" passed, 0 failed\n")
    info = run(environment / "bin/cpu-ops", "info", cwd=tmp_path).stdout
    assert "torch 2.13.0" in info
    assert "vLLM is not installed" in info
    script = "import torch; x = torch.ones(3, 3); print(torch.compile(torch.mm, backend='cpu_ops')(x, x).sum().item())"
    assert run(environment / "bin/python", "-c", script, cwd=tmp_path).stdout == "27.0\n"
    # `prepack` leans on private names of torch, and so does following a write through a view.
    script = """
import torch, cpu_ops
layer = cpu_ops.prepack(torch.nn.Linear(3, 2, bias=False))
layer.weight.data[:].fill_(2)
with torch.no_grad():
    print(layer(torch.ones(3)).tolist(), torch.compile(layer, backend="cpu_ops")(torch.ones(1, 3)).tolist())
"""
    assert run(environment / "bin/python", "-c", script, cwd=tmp_path).stdout == "[6.0, 6.0] [[6.0, 6.0]]\n"
    for lend in ("other.data = weight", "other.set_(weight.untyped_storage())"):
        script = f"""
import torch, cpu_ops
other, weight = torch.ones(2, 3), cpu_ops.prepack(torch.nn.Linear(3, 2)).weight
{lend}; other.sum()
"""
        assert "has no memory" in run(environment / "bin/python", "-c", script, cwd=tmp_path, status=1).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_importing_loads_one_library_and_changes_nothing():
    script = """
import os, sys, torch
def state():
    libraries = {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}
    return {name for name in libraries if "omp" in name or "cpu_ops" in name}, dict(os.environ), torch.get_num_threads()
before = state()
import cpu_ops
cpu_ops.linear(torch.ones(64, 512), torch.ones(512, 512))
after = state()
assert before[1:] == after[1:]
added = [os.path.basename(name) for name in after[0] - before[0]]
print(added, sorted({"vllm", "triton", "zentorch", "torch._inductor"} & set(sys.modules)))
"""
    assert run(sys.executable, "-c", script).stdout.strip() == "['libcpu_ops.so'] []"
