"""Serves AutoRound's integer weights as the GPTQ or AWQ weights that they are.

On a CPU, vLLM takes only some of them, and builds plain experts for quantised ones.
Way out: vLLM's AutoRound method leaves the choice of kernel to its GPTQ and AWQ methods.
"""

from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch, with_value
from cpu_ops._vllm_plugin.refusal import not_served


def _method(self: Any, config: Any, layer: Any, prefix: str, scheme: Any) -> Any:
    from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
    from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig

    size = {"weight_bits": scheme.bits, "group_size": scheme.group_size, "lm_head_quantized": True}
    if scheme.is_awq and scheme.bits == 4:
        return AutoAWQConfig(**size, zero_point=not scheme.sym).get_quant_method(layer, prefix)
    if scheme.is_gptq and scheme.bits in (4, 8) and scheme.sym:
        gptq = AutoGPTQConfig(**size, desc_act=False, is_sym=True, dynamic={}, full_config={})
        gptq.modules_in_block_to_quantize = [prefix]
        return gptq.get_quant_method(layer, prefix)
    kind = f"{'' if scheme.sym else 'a'}symmetric weights of {scheme.bits} bits"
    raise not_served(f"AutoRound's {kind}, packed as {scheme.packing_format}")


_SCHEME = "vllm.model_executor.layers.quantization.inc.schemes.inc_wna16_scheme:INCWna16Scheme"

PATCH = Patch({f"{_SCHEME}.get_{kind}_method": with_value(_method) for kind in ("linear", "moe")})
