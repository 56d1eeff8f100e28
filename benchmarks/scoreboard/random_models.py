"""Models of random weights, with the layers of real ones that are too large for a small machine, or not to be had."""

from pathlib import Path
from typing import Any

import torch
import transformers

_FOLDER = Path(__file__).parents[2] / "build/models"
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

CONFIGS: dict[str, dict[str, Any]] = {
    # Its vocabulary is the tokenizer's, since the real head would outweigh so few layers.
    "Qwen3-30B-A3B-4-random-layers": {
        **{"model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 2048, "vocab_size": 49152},
        **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    },
}


def resolve(model: str) -> str:
    """The folder of one of CONFIGS, which is made once. Any other model is returned as it is."""
    if model not in CONFIGS:
        return model
    folder = _FOLDER / model
    if not folder.exists():
        torch.manual_seed(0)
        unfinished, config = (
            folder.with_name(f"{model}.unfinished"),
            transformers.AutoConfig.for_model(**CONFIGS[model]),
        )
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(unfinished)
        transformers.AutoTokenizer.from_pretrained(_TOKENIZER).save_pretrained(unfinished)
        unfinished.rename(folder)
    return str(folder)
