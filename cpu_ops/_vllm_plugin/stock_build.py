"""What we leave to vLLM's own CPU build, and refuse at start-up if that is not installed."""

from dataclasses import dataclass
from typing import Any

from cpu_ops._vllm_plugin import activation

_OUR_QUANTIZATIONS = (
    None,
    "compressed-tensors",
    "fp8",
    "gptq",
    "auto_gptq",
    "gptq_marlin",
    "awq",
    "auto_awq",
    "awq_marlin",
)


@dataclass(frozen=True)
class Loan:
    """The parts of that build which one configuration runs on. Its linear layers stay ours."""

    attention: bool = False
    runner: bool = False


def is_installed() -> bool:
    return activation.this_host().has_stock_cpu_build


def require(feature: str, *, triton: bool = False) -> None:
    from vllm.triton_utils import HAS_TRITON

    if not is_installed() or (triton and not HAS_TRITON):
        raise ValueError(
            f"cpu-ops does not serve {feature} by itself; "
            f"install vLLM's own CPU build{' and triton-cpu' if triton else ''} beside it"
        )


def loan_for(config: Any) -> Loan:
    from cpu_ops._vllm_plugin import internals

    model = config.model_config
    if model and model.quantization not in _OUR_QUANTIZATIONS:
        require(f"checkpoints quantised with {model.quantization}")
    for feature in (runner := internals.what_needs_the_triton_runner(config)):
        require(feature, triton=True)
    attention = {
        "multi-head latent attention": model and model.use_mla,
        "state-space layers": model and (model.has_inner_state or model.is_hybrid),
        "KV connectors": config.kv_transfer_config,
    }
    for feature in filter(attention.get, attention):
        require(feature)
    # The Triton runner builds a draft's metadata ahead of its use, and our layers hold one step's at a time.
    return Loan(attention=bool(runner) or any(attention.values()), runner=bool(runner))
