"""Finds the MTP head with which a model was trained to guess its next tokens."""

from pathlib import Path

from vllm.config import VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from cpu_ops._vllm_plugin.checkpoints.gguf import LOAD_FORMAT, folder

# The models whose heads `auto` takes, with what the names of a head's tensors start with.
_PREFIXES = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), "mtp."),
    **dict.fromkeys(("deepseek_v3", "glm4_moe"), "model.layers.{layers}."),
}


def has_one(config: VllmConfig) -> bool:
    """A fine-tune often keeps a configuration that counts a head, but not the head's weights."""
    model, text = config.model_config, config.model_config.hf_text_config
    count = getattr(text, "mtp_num_hidden_layers", None) or getattr(text, "num_nextn_predict_layers", None)
    if text.model_type not in _PREFIXES or count != 1 or model.using_transformers_backend():
        return False
    if config.load_config.load_format == LOAD_FORMAT:
        return bool(folder.read_index(Path(model.model)).head_sources)
    if config.load_config.load_format not in ("auto", "safetensors"):
        return False
    prefix = _PREFIXES[text.model_type].format(layers=text.num_hidden_layers)
    return any(
        name.startswith(prefix) for name in get_safetensors_params_metadata(model.model, revision=model.revision)
    )
