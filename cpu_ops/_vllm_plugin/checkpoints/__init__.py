"""Reads weights into our layers: from GGUF files, from quantised checkpoints, and by quantising at load."""

from typing import TYPE_CHECKING

from cpu_ops._vllm_plugin.checkpoints import gguf

if TYPE_CHECKING:
    from vllm.config import VllmConfig

AT_LOAD = ("cpu_int12", "cpu_int8", "cpu_int4")


def is_quantized_by_us(config: "VllmConfig") -> bool:
    return config.load_config.load_format == gguf.LOAD_FORMAT or config.model_config.quantization in AT_LOAD
