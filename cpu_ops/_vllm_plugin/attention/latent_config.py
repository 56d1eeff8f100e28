"""Chooses between our form of multi-head latent attention, and vLLM's expansion of it into ordinary attention."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cpu_ops._ops.attention import MAX_HEAD_SIZE
from cpu_ops._vllm_plugin import logger

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig


def _obstacle(config: "VllmConfig", model: "ModelConfig") -> str | None:
    if config.cache_config.cache_dtype.startswith("fp8"):
        return "a float8 cache"
    if config.lora_config:
        return "LoRA"  # An adapter may change kv_b_proj, which the latent form has taken apart.
    if model.get_head_size() > MAX_HEAD_SIZE or not getattr(model.hf_text_config, "qk_rope_head_dim", 0):
        return "a latent of this shape"
    return None


def update_config(config: "VllmConfig") -> None:
    spec = config.speculative_config
    for model in (config.model_config, spec and spec.draft_model_config):
        if model and model.use_mla and (obstacle := _obstacle(config, model)):
            logger.info("With %s, latent attention is expanded, and its KV cache is several times larger", obstacle)
            _expand(model)


def _expand(model: "ModelConfig") -> None:
    """Does for one model what VLLM_MLA_DISABLE=1 does for a process. vLLM derives the head size from that variable."""
    before = os.environ.get("VLLM_MLA_DISABLE", "0")
    os.environ["VLLM_MLA_DISABLE"] = "1"
    model.model_arch_config = model.get_model_arch_config()
    os.environ["VLLM_MLA_DISABLE"] = before
    model.model_arch_config.is_deepseek_mla = False


@contextlib.contextmanager
def hidden(model: "ModelConfig | None") -> Iterator[None]:
    """Hides latent attention from vLLM's CPU defaults, which would turn off chunked prefill and prefix caching."""
    if model is None or not model.use_mla:
        yield
        return
    model.model_arch_config.is_deepseek_mla = False
    try:
        yield
    finally:
        model.model_arch_config.is_deepseek_mla = True
