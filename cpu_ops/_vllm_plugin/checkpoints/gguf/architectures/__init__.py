"""GGUF's architectures, as the configurations and tensor names of Transformers. The conventions are llama.cpp's.

To add one, write a function that describes it with the parts in parts.py, and name that here.
"""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.checkpoints.gguf.architectures import attention_only, gemma, hybrids, qwen
from cpu_ops._vllm_plugin.checkpoints.gguf.architectures.model import Model
from cpu_ops._vllm_plugin.checkpoints.gguf.header import StoredTensor

_ARCHITECTURES: dict[str, Callable[[Model], None]] = {
    "llama": attention_only.llama,  # Also Mistral and Mixtral.
    "mistral3": attention_only.mistral3,
    "granite": attention_only.granite,
    "granitemoe": attention_only.granite,
    "granitehybrid": hybrids.granite_hybrid,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3moe": qwen.qwen3,
    "qwen3next": qwen.qwen35,
    "qwen35": qwen.qwen35,
    "qwen35moe": qwen.qwen35,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "gpt-oss": attention_only.gpt_oss,
    "phi3": attention_only.phi3,
    "glm4moe": attention_only.glm4_moe,
    "deepseek2": attention_only.deepseek2,
    "lfm2": hybrids.lfm2,
    "lfm2moe": hybrids.lfm2,
    "nemotron_h": hybrids.nemotron_h,
    "nemotron_h_moe": hybrids.nemotron_h,
    "bert": attention_only.bert,
}


def describe(metadata: dict[str, Any], stored: dict[str, StoredTensor]) -> Model:
    """Raises ValueError unless the keys and the tensors are those of the file's architecture."""
    name = str(metadata.get("general.architecture"))[:80]
    if name not in _ARCHITECTURES:
        raise ValueError(f"its architecture is {name}, but must be one of {', '.join(_ARCHITECTURES)}")
    model = Model(name, metadata, stored)
    _ARCHITECTURES[name](model)
    model.finish()
    return model
