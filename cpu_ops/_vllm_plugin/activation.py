"""Whether the plugin takes over. A platform plugin wins over vLLM's own platforms, so it must know when not to."""

import importlib.metadata
from dataclasses import dataclass
from pathlib import Path

from cpu_ops._runtime import machine, settings

SUPPORTED_VLLM = ("0.34", "0.35")

# Device files, since asking a driver takes time and may initialise it.
_ACCELERATORS = ("nvidia[0-9]*", "dxg", "kfd", "accel/accel*", "accel[0-9]*", "neuron[0-9]*", "davinci[0-9]*")


@dataclass(frozen=True)
class Host:
    vllm_version: str | None
    accelerator: str | None = None
    amx: bool = False

    @property
    def has_stock_cpu_build(self) -> bool:
        return "cpu" in (self.vllm_version or "")

    @property
    def version_mismatch(self) -> str | None:
        if ".".join((self.vllm_version or "").split(".")[:2]) in SUPPORTED_VLLM:
            return None
        return f"vLLM is {self.vllm_version}, and cpu-ops is made for {' and '.join(SUPPORTED_VLLM)}"


def this_host() -> Host:
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        version = None
    devices = (str(path) for pattern in _ACCELERATORS for path in Path("/dev").glob(pattern))
    return Host(version, next(devices, None), machine.has_amx())


def reason_to_stand_aside(host: Host) -> str | None:
    setting = settings.vllm()
    if host.vllm_version is None:
        return "vLLM is not installed"
    if setting == "off":
        return "CPU_OPS_VLLM is off"
    if settings.vllm_forced_to_stock_cpu():
        return "VLLM_TARGET_DEVICE=cpu makes vLLM skip every platform plugin; unset it"
    if setting == "on":
        return None
    if host.version_mismatch:
        reason = host.version_mismatch
    elif host.accelerator and not host.has_stock_cpu_build:
        reason = f"this host has an accelerator ({host.accelerator})"
    elif host.amx and host.has_stock_cpu_build:
        reason = "this CPU has AMX, which vLLM's own CPU build uses"
    else:
        return None
    return f"{reason}; CPU_OPS_VLLM=on overrides that"
