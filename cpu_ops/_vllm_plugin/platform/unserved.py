"""Says which of vLLM's quantisation methods we serve, and refuses the others at start-up unless we can borrow them."""

from typing import TYPE_CHECKING, Any

from cpu_ops._vllm_plugin import stock_build

if TYPE_CHECKING:
    from vllm.config import ModelConfig

_FOR_CHECKPOINTS = (
    *("compressed-tensors", "fp8", "gpt_oss_mxfp4", "modelopt_fp4"),
    *("gptq", "auto_gptq", "gptq_marlin", "awq", "auto_awq", "awq_marlin"),
)
# These quantise a plain checkpoint as it loads. vLLM calls its own online quantisation.
_ONLINE = ("fp8_per_tensor", "fp8_per_channel", "fp8_per_block")
AT_LOAD = ("cpu_int8", "cpu_int4")


def check_config(model: "ModelConfig | None") -> None:
    """Checks what the names alone show. `linear_kernels.refuse_unserved_layers` checks each layer once it is loaded."""
    if not model:
        return
    if model.quantization not in (None, "online", *_FOR_CHECKPOINTS, *_ONLINE, *AT_LOAD):
        if model.model_arch_config.quantization_config:
            stock_build.require(f"checkpoints quantised with {model.quantization}")
        else:
            _refuse_online(f"--quantization {model.quantization}")
    if model.quantization_config:
        if model.quantization in AT_LOAD:
            raise ValueError(f"cpu-ops takes no --quantization-config with --quantization {model.quantization}")
        for scheme in _other_online_schemes(model.quantization_config):
            _refuse_online(f"--quantization-config with {scheme}")


def _other_online_schemes(arguments: Any) -> list[str]:
    """Returns the schemes that we lack among those asked for linear layers. MoE layers are checked as they load."""
    from vllm.config.quantization import resolve_quantization_config

    ours = [None, *(resolve_quantization_config(name, None).linear.weight for name in _ONLINE)]
    schemes = [arguments.linear, *(arguments.targets or {}).values()]  # A target has a scheme or a scheme's name.
    return [str(x) for x in schemes if x and (x not in _ONLINE if isinstance(x, str) else x.weight not in ours)]


def _refuse_online(option: str) -> None:
    if not stock_build.is_installed():
        ours = ", ".join(AT_LOAD + _ONLINE)
        raise ValueError(f"cpu-ops does not serve {option}; it can quantise a plain checkpoint only with {ours}")
