"""Decides whether the plugin takes over. It would win over vLLM's own platforms, so it must know when not to."""

import functools
import importlib.metadata
import importlib.util
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from cpu_ops._runtime import machine, settings

SUPPORTED_VLLM = "0.36"  # With its patch releases.


@dataclass(frozen=True)
class Host:
    vllm_version: str | None
    accelerator: str | None = None
    amx: bool = False
    has_other_plugin: bool = False

    @property
    def has_stock_cpu_build(self) -> bool:
        return "cpu" in (self.vllm_version or "")

    @property
    def can_use_accelerator(self) -> bool:
        """vLLM's CPU build cannot, and nor can its build with no kernels, unless another plugin supplies them."""
        is_empty = "+empty" in (self.vllm_version or "")
        return not self.has_stock_cpu_build and (not is_empty or self.has_other_plugin)

    @property
    def version_mismatch(self) -> str | None:
        """Says what is wrong with the installed version, and ends with the command that mends it."""
        if f"{self.vllm_version}.".startswith(f"{SUPPORTED_VLLM}."):
            return None
        if "+empty" in (self.vllm_version or ""):  # pip would replace it by 9 GB for GPUs.
            remedy = f"in the checkout of cpu-ops, run {shlex.join(['scripts/install-serving', sys.prefix])}"
        else:
            remedy = f"run {shlex.join([sys.executable, '-m', 'pip', 'install', f'vllm=={SUPPORTED_VLLM}.*'])}"
        return f"cpu-ops is made for vLLM {SUPPORTED_VLLM}, but this is {self.vllm_version}; {remedy}"


def _has_other_plugin() -> bool:
    """Gaudi, Neuron and Ascend each need a platform plugin of their own, and a TPU needs its library."""
    plugins = importlib.metadata.entry_points(group="vllm.platform_plugins")
    return bool(plugins.names - {"cpu_ops"} or importlib.util.find_spec("libtpu"))


def find_accelerator(root: Path = Path("/")) -> str | None:
    """Returns the device file of an accelerator that the installed software could serve on.

    A device alone proves nothing: laptops have integrated GPUs and NPUs, and every WSL2 machine has /dev/dxg. This goes
    by files, since asking a driver takes time and may initialise it.
    """
    patterns = []
    if torch.version.cuda:
        # Under WSL2, Windows puts this library there only if it has an NVIDIA driver.
        patterns += ["nvidia[0-9]*", "dxg"] if any(root.glob("usr/lib/wsl/lib/libcuda.so*")) else ["nvidia[0-9]*"]
    if torch.version.hip:
        patterns += ["kfd", "dxg"]
    if torch.version.xpu:
        patterns += ["dri/renderD*", "dxg"]
    if _has_other_plugin():
        patterns += ["accel/accel*", "accel[0-9]*", "neuron[0-9]*", "davinci[0-9]*"]
    return next((str(path) for pattern in patterns for path in (root / "dev").glob(pattern)), None)


@functools.cache
def this_host() -> Host:
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        version = None
    return Host(version, find_accelerator(), machine.has_amx(), _has_other_plugin())


def reason_to_stand_aside(host: Host) -> str | None:
    setting = settings.vllm()
    if host.vllm_version is None:
        return "vLLM is not installed"
    if setting == "off":
        return "CPU_OPS_VLLM is off"
    if settings.vllm_forced_to_stock_cpu():
        return "VLLM_TARGET_DEVICE=cpu makes vLLM skip every platform plugin; unset it"
    if host.version_mismatch or setting == "on":
        return host.version_mismatch
    if host.accelerator and host.can_use_accelerator:
        reason = f"this host has an accelerator ({host.accelerator})"
    elif host.amx and host.has_stock_cpu_build:
        reason = "this CPU has AMX, which vLLM's own CPU build uses"
    else:
        return None
    return f"{reason}; CPU_OPS_VLLM=on overrides that"
