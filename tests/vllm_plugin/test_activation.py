import pytest

from cpu_ops._vllm_plugin.activation import Host, reason_to_stand_aside


@pytest.mark.parametrize(
    ("host", "env", "words"),
    [
        (Host("0.35.0"), {}, None),
        (Host("0.34.0"), {}, None),
        (Host("0.35.1+cpu"), {}, None),
        (Host("0.350.0"), {}, "made for 0.34 and 0.35"),
        (Host("0.35.0", amx=True), {}, None),
        (Host("0.35.0+cpu", accelerator="/dev/nvidia0"), {}, None),
        (Host("0.35.0", accelerator="/dev/nvidia0"), {"CPU_OPS_VLLM": "on"}, None),
        (Host("0.35.0", accelerator="/dev/nvidia0"), {}, "accelerator (/dev/nvidia0)"),
        (Host("0.35.0+cpu", amx=True), {}, "AMX"),
        (Host("0.32.0"), {}, "vLLM is 0.32.0"),
        (Host(None), {"CPU_OPS_VLLM": "on"}, "not installed"),
        (Host("0.35.0"), {"CPU_OPS_VLLM": "off"}, "is off"),
        (Host("0.35.0"), {"CPU_OPS_VLLM": "on", "VLLM_TARGET_DEVICE": "cpu"}, "VLLM_TARGET_DEVICE"),
    ],
)
def test_the_plugin_stands_aside_when_it_should(host, env, words, monkeypatch):
    for name in ("CPU_OPS_VLLM", "VLLM_TARGET_DEVICE"):
        monkeypatch.setenv(name, env.get(name, ""))
    reason = reason_to_stand_aside(host)
    assert reason is None if words is None else words in reason
