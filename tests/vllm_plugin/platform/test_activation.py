import pytest
import torch

from cpu_ops._vllm_plugin.platform import activation
from cpu_ops._vllm_plugin.platform.activation import Host, reason_to_stand_aside


@pytest.mark.parametrize(
    ("host", "env", "words"),
    [
        (Host("0.36.0"), {}, None),
        (Host("0.35.0"), {"CPU_OPS_VLLM": "on"}, "-m pip install 'vllm==0.36.*'"),
        (Host("0.37.0+empty"), {}, "run scripts/install-serving /"),
        (Host("0.36.1+cpu"), {}, None),
        (Host("0.360.0"), {}, "made for vLLM 0.36"),
        (Host("0.36.0", amx=True), {}, None),
        (Host("0.36.0+cpu", accelerator="/dev/nvidia0"), {}, None),
        (Host("0.36.0", accelerator="/dev/nvidia0"), {"CPU_OPS_VLLM": "on"}, None),
        (Host("0.36.0", accelerator="/dev/nvidia0"), {}, "accelerator (/dev/nvidia0)"),
        (Host("0.36.0+cpu", amx=True), {}, "AMX"),
        (Host("0.32.0"), {}, "this is 0.32.0"),
        (Host(None), {"CPU_OPS_VLLM": "on"}, "not installed"),
        (Host("0.36.0"), {"CPU_OPS_VLLM": "off"}, "is off"),
        (Host("0.36.0"), {"CPU_OPS_VLLM": "on", "VLLM_TARGET_DEVICE": "cpu"}, "VLLM_TARGET_DEVICE"),
    ],
)
def test_the_plugin_stands_aside_when_it_should(host, env, words, monkeypatch):
    for name in ("CPU_OPS_VLLM", "VLLM_TARGET_DEVICE"):
        monkeypatch.setenv(name, env.get(name, ""))
    reason = reason_to_stand_aside(host)
    assert reason is None if words is None else words in reason


def test_a_vllm_with_no_kernels_is_taken_over_unless_another_plugin_can_drive_the_accelerator(monkeypatch):
    monkeypatch.delenv("CPU_OPS_VLLM", raising=False)
    assert reason_to_stand_aside(Host("0.36.0+empty", accelerator="/dev/nvidia0")) is None
    assert "davinci0" in reason_to_stand_aside(Host("0.36.0+empty", accelerator="/dev/davinci0", has_other_plugin=True))


@pytest.mark.parametrize(
    ("files", "software", "found"),
    [
        (["dev/nvidia0"], "cuda", True),
        (["dev/nvidia0"], None, False),
        (["dev/kfd", "dev/dri/renderD128"], "cuda", False),  # An integrated Radeon.
        (["dev/kfd"], "hip", True),
        (["dev/accel/accel0"], "cuda", False),  # A laptop's NPU.
        (["dev/accel/accel0"], "plugin", True),
        (["dev/dxg"], "cuda", False),  # WSL2.
        (["dev/dxg", "usr/lib/wsl/lib/libcuda.so.1"], "cuda", True),
        (["dev/dri/renderD128"], "xpu", True),
        ([], "xpu", False),
    ],
)
def test_an_accelerator_counts_only_if_the_installed_software_can_drive_it(
    files, software, found, tmp_path, monkeypatch
):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for build in ("cuda", "hip", "xpu"):
        monkeypatch.setattr(torch.version, build, "1.0" if build == software else None)
    monkeypatch.setattr(activation, "_has_other_plugin", lambda: software == "plugin")
    assert activation.find_accelerator(tmp_path) == (str(tmp_path / files[0]) if found else None)
