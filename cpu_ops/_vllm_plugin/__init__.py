"""vLLM's two entry points. They run while vLLM is still choosing its platform, so this module imports none of it."""

import logging

from cpu_ops._runtime import settings as _settings
from cpu_ops._vllm_plugin import activation

# Under vLLM's logger, so that it has vLLM's handlers, level and format.
logger = logging.getLogger("vllm.cpu_ops")


def platform() -> str | None:
    try:
        if activation.reason_to_stand_aside(activation.this_host()):
            return None
    except ValueError:
        # vLLM would swallow the error here, and fail later for want of a platform. `register` raises it again.
        pass
    return "cpu_ops._vllm_plugin.platform_class.CpuOpsPlatform"


def register() -> None:
    """Runs in every process of vLLM, whichever platform it has chosen."""
    host = activation.this_host()
    if reason := activation.reason_to_stand_aside(host):
        surprising = _settings.vllm_forced_to_stock_cpu() or (host.version_mismatch and _settings.vllm() == "auto")
        logger.log(logging.WARNING if surprising else logging.INFO, "cpu-ops stands aside: %s", reason)
    elif host.version_mismatch:
        logger.warning("%s; if it fails, set CPU_OPS_VLLM=off", host.version_mismatch)
