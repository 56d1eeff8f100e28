"""Registers our quantisation methods with vLLM. Every process imports this, so it leaves vLLM's layers for later."""

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from cpu_ops._runtime.library import FLOAT_DTYPES


class AtLoadConfig(QuantizationConfig):
    quantize: ClassVar[str]  # As in `pack_weight`.

    def get_name(self) -> Any:
        return f"cpu_{self.quantize}"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "AtLoadConfig":
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from cpu_ops._vllm_plugin.checkpoints import at_load

        return at_load.method_for(self.quantize, layer, prefix)


@register_quantization_config("cpu_int12")
class Int12Config(AtLoadConfig):
    quantize = "int12"


@register_quantization_config("cpu_int8")
class Int8Config(AtLoadConfig):
    quantize = "int8"


@register_quantization_config("cpu_int4")
class Int4Config(AtLoadConfig):
    quantize = "int4"
