"""vLLM's two entry points. They run while vLLM is still choosing its platform, so this module must not import vLLM."""

import importlib
import logging
import os

from cpu_ops._runtime import settings
from cpu_ops._vllm_plugin import activation, log, patches
from cpu_ops._vllm_plugin.log import logger


def platform() -> str | None:
    """Returns the path of our platform class, or None to leave the choice to vLLM."""
    try:
        if activation.reason_to_stand_aside(activation.this_host()):
            return None
    except ValueError:
        # A setting is invalid. vLLM would swallow the error here and then find no platform, so `register` raises it.
        pass
    log.drop_misleading_lines()
    # vLLM takes an empty list to mean that Ray will reveal a GPU later, and then calls Triton kernels that have no
    # driver. "-1" hides every GPU just the same, without that meaning.
    if not os.environ.get("CUDA_VISIBLE_DEVICES", "unset").strip():
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    return "cpu_ops._vllm_plugin.platform_class.CpuOpsPlatform"


def register() -> None:
    """Runs in every process of vLLM, whichever platform it has chosen."""
    host = activation.this_host()
    if reason := activation.reason_to_stand_aside(host):
        surprising = settings.vllm_forced_to_stock_cpu() or (host.version_mismatch and settings.vllm() == "auto")
        logger.log(logging.WARNING if surprising else logging.INFO, "cpu-ops stands aside: %s", reason)
        return
    if host.version_mismatch:
        logger.warning("%s; if it fails, set CPU_OPS_VLLM=off", host.version_mismatch)
    patches.apply(patches.IN_EVERY_PROCESS)
    importlib.import_module(f"{__name__}.quantization.configs")


__all__ = ["logger", "platform", "register"]
