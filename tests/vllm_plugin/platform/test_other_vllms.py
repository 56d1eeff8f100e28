"""The `vllm` command beside other releases and builds of vLLM."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cpu_ops._cli.timing.server import LOOPBACK_ONLY
from tests.packaging.commands import ROOT, run
from tests.vllm_plugin.engine import OPTIONS, assert_logprobs_match, generate, some_prompts
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_models import build


def declare(folder, version):
    """Returns the environment in which the installed vLLM has this version."""
    info = folder / f"packages/vllm-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    return {"PYTHONPATH": str(info.parent)}


def last_line_of_serve(folder, env):
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--host", "127.0.0.1"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 300}
    result = subprocess.run(command, env=os.environ | LOOPBACK_ONLY | env, **options)
    assert result.returncode == 1
    assert "Traceback" not in result.stdout
    return result.stdout.splitlines()[-1]


def advice(version):
    return f"error: cpu-ops is made for vLLM 0.36, but this is {version}; run {sys.executable} -m pip install"


def test_on_a_later_release_the_last_line_is_ours_even_when_forced_on(tmp_path):
    env = declare(tmp_path, "0.99.0") | {"CPU_OPS_VLLM": "on"}
    assert last_line_of_serve(tmp_path, env) == f"{advice('0.99.0')} 'vllm==0.36.*'"


@pytest.mark.slow
def test_on_a_real_earlier_release_the_last_line_is_ours(tmp_path):
    packages, uv = ROOT / "build/vllm-0.35", Path(sys.executable).with_name("uv")
    earlier = ["vllm==0.35.0", "orjson"]  # That is the one dependency that it lacks here.
    run(uv, "pip", "install", "--python", sys.executable, "--no-deps", "--target", packages, *earlier)
    assert last_line_of_serve(tmp_path, {"PYTHONPATH": str(packages)}).startswith(advice("0.35.0"))


def serve_and_name_the_platform(folder, prompts):
    import vllm
    from vllm.platforms import current_platform

    result = generate(vllm.LLM(folder, dtype="float32", enforce_eager=True, **OPTIONS), prompts)
    return result | {"platform": type(current_platform).__name__, "has_its_kernels": "vllm._C" in sys.modules}


def test_it_takes_over_beside_the_cpu_build_with_zentorch(tmp_path):
    """vLLM goes by its version to tell that build, and would then choose its own CPU or Zen platform."""
    model, env = build("granite"), declare(tmp_path, f"{importlib.metadata.version('vllm')}+cpu")
    model.save_pretrained(tmp_path)
    env |= {"CPU_OPS_VLLM": "on"} if "amx_tile" in Path("/proc/cpuinfo").read_text() else {}
    result = in_process(serve_and_name_the_platform, str(tmp_path), some_prompts(), env=env, afresh=True)
    assert (result.platform, result.has_its_kernels) == ("CpuOpsPlatform", False)
    assert_logprobs_match(model, result, 2e-4)
