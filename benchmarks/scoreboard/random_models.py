"""Models of random weights, with the layers of real ones that are too large for a small machine, or not to be had."""

from pathlib import Path
from typing import Any

import torch
import transformers

_FOLDER = Path(__file__).parents[2] / "build/models"
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

# What all sizes of Qwen3.5 share.
QWEN35: dict[str, Any] = {
    **{"model_type": "qwen3_5_text", "vocab_size": 248320, "head_dim": 256, "full_attention_interval": 4},
    **{"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
}

CONFIGS: dict[str, dict[str, Any]] = {
    # Its vocabulary is the tokenizer's, since the real head would outweigh so few layers.
    "Qwen3-30B-A3B-4-random-layers": {
        **{"model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 2048, "vocab_size": 49152},
        **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    },
    "Qwen3.5-0.8B-random": QWEN35
    | {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584, "tie_word_embeddings": True}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
}


def resolve(model: str) -> str:
    """The folder of one of CONFIGS, which is made once. Any other model is returned as it is."""
    if model not in CONFIGS:
        return model
    folder = _FOLDER / model
    if not folder.exists():
        torch.manual_seed(0)
        unfinished = folder.with_name(f"{model}.unfinished")
        config = transformers.AutoConfig.for_model(**CONFIGS[model])
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(unfinished)
        transformers.AutoTokenizer.from_pretrained(_TOKENIZER).save_pretrained(unfinished)
        unfinished.rename(folder)
    return str(folder)
