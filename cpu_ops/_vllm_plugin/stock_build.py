"""Decides what we borrow from vLLM's own CPU build, and refuses those things at start-up if it is not installed.

That build is the "stock build" in this package's names. It has the CPU kernels that the vLLM on PyPI lacks. To borrow
a layer is to leave it on those kernels.

A layer is borrowed by itself: its neighbours stay on our kernels. The attention back end, the recurrent layers, the MoE
method and the quantised kernels each call `require` for the one layer that they cannot run.
"""

from typing import TYPE_CHECKING

from cpu_ops._vllm_plugin import activation

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def is_installed() -> bool:
    return activation.this_host().has_stock_cpu_build


def require(feature: str, *, triton: bool = False) -> None:
    """Raises unless `feature` can be borrowed. `triton` says that vLLM's CPU build needs triton-cpu for it."""
    from vllm.triton_utils import HAS_TRITON

    if not is_installed() or (triton and not HAS_TRITON):
        raise ValueError(
            f"cpu-ops does not serve {feature} by itself; "
            f"install vLLM's own CPU build{' and triton-cpu' if triton else ''} beside it"
        )


def features_of_triton_runner(config: "VllmConfig") -> list[str]:
    """Returns the features of this configuration that only vLLM's Triton runner has."""
    return config._get_standalone_cpu_model_runner_unsupported_features()


def check_config(config: "VllmConfig") -> None:
    """Refuses what the configuration alone shows that we can neither run nor borrow, before any weight is read."""
    for feature in features_of_triton_runner(config):
        require(feature, triton=True)
    if config.model_config and hasattr(config.model_config.hf_text_config, "index_topk"):
        require("sparse latent attention")
