"""vLLM's two entry points. They run while vLLM is still choosing its platform, so this module imports none of it."""

import logging

from cpu_ops import _settings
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
    if reason := activation.reason_to_stand_aside(activation.this_host()):
        level = logging.WARNING if _settings.vllm_forced_to_stock_cpu() else logging.INFO
        logger.log(level, "cpu-ops stands aside: %s", reason)
