"""vLLM's two entry points. The first runs while vLLM is still choosing its platform, and so must not import it."""

import importlib
import logging
import sys

from cpu_ops._runtime import settings
from cpu_ops._vllm_plugin import logger
from cpu_ops._vllm_plugin.patches import gguf_model, hidden_gpus, misleading_lines, request_checks, server_events
from cpu_ops._vllm_plugin.platform import activation, garbage, log
from cpu_ops._vllm_plugin.refusal import Refusal

# Those for the front end and the engine. worker/patching.py has the rest.
_PATCHES = (
    *("adapter_versions", "bursts", "early_checks", "failed_requests", "model_inspection", "orphans"),
    *("runner_features", "small_queues"),
)


def choose() -> str | None:
    """Returns the path of our platform class, or None to leave the choice to vLLM."""
    host = activation.this_host()
    try:
        if activation.reason_to_stand_aside(host):
            return None
    except settings.SettingError:  # vLLM would swallow this and then find no platform, so `register` raises it.
        if host.version_mismatch:
            return None
    garbage.pause()
    misleading_lines.apply()
    hidden_gpus.apply()
    return "cpu_ops._vllm_plugin.platform.platform_class.CpuOpsPlatform"


def register() -> None:
    """Runs in every process of vLLM, whichever platform it has chosen."""
    from vllm.platforms import current_platform

    host = activation.this_host()
    if reason := activation.reason_to_stand_aside(host):
        is_wrong_version = reason == host.version_mismatch
        # With no platform, vLLM would end with "Failed to infer device type".
        if is_wrong_version and (settings.vllm() == "on" or not current_platform.device_type):
            log.shorten_refusals()
            raise Refusal(reason)
        is_surprising = is_wrong_version or settings.vllm_forced_to_stock_cpu()
        logger.log(logging.WARNING if is_surprising else logging.INFO, "cpu-ops stands aside: %s", reason)
        return

    from cpu_ops._vllm_plugin.checkpoints.gguf import arguments
    from cpu_ops._vllm_plugin.platform import requests

    gguf_model.PATCH.apply(arguments)
    request_checks.PATCH.apply(requests.check)
    if server_events.SERVER_MODULE in sys.modules:  # An engine or an offline program has no need to import it.
        server_events.PATCH.apply(importlib.import_module("cpu_ops._vllm_plugin.platform.front_end"))
    for name in _PATCHES:
        importlib.import_module(f"cpu_ops._vllm_plugin.patches.{name}").PATCH.apply()
    for registering in ("checkpoints.configs", "speculation.config"):
        importlib.import_module(f"cpu_ops._vllm_plugin.{registering}")
