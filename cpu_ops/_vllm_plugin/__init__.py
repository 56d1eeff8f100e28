"""vLLM's two entry points. They run while vLLM is still choosing its platform, so this module must not import vLLM."""

import logging

from cpu_ops._runtime import settings
from cpu_ops._vllm_plugin import activation

# A child of vLLM's logger has vLLM's handlers, level and format.
logger = logging.getLogger("vllm.cpu_ops")


def platform() -> str | None:
    """Returns the path of our platform class, or None to leave the choice to vLLM."""
    try:
        if activation.reason_to_stand_aside(activation.this_host()):
            return None
    except ValueError:
        # A setting is invalid. vLLM would swallow the error here and then find no platform, so `register` raises it.
        pass
    return "cpu_ops._vllm_plugin.platform_class.CpuOpsPlatform"


def register() -> None:
    """Runs in every process of vLLM, whichever platform it has chosen."""
    host = activation.this_host()
    if reason := activation.reason_to_stand_aside(host):
        surprising = settings.vllm_forced_to_stock_cpu() or (host.version_mismatch and settings.vllm() == "auto")
        logger.log(logging.WARNING if surprising else logging.INFO, "cpu-ops stands aside: %s", reason)
    elif host.version_mismatch:
        logger.warning("%s; if it fails, set CPU_OPS_VLLM=off", host.version_mismatch)
