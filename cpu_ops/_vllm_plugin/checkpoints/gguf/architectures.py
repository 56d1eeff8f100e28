"""GGUF's architectures, as the configurations and tensor names of Transformers. The conventions are llama.cpp's."""

import math
from typing import Any, NamedTuple

import torch

from cpu_ops._vllm_plugin.checkpoints.gguf.files import StoredTensor

# The tensors of a layer, by GGUF's name: their module in Transformers, and the sizes of their axes.
_LAYER = {
    "attn_norm": ("input_layernorm", "hidden"),
    "attn_q": ("self_attn.q_proj", "queries hidden"),
    "attn_k": ("self_attn.k_proj", "keys hidden"),
    "attn_v": ("self_attn.v_proj", "keys hidden"),
    "attn_output": ("self_attn.o_proj", "hidden queries"),
    "ffn_norm": ("post_attention_layernorm", "hidden"),
}
_MLP = {
    "ffn_gate": ("mlp.gate_proj", "inner hidden"),
    "ffn_up": ("mlp.up_proj", "inner hidden"),
    "ffn_down": ("mlp.down_proj", "hidden inner"),
}
_QK_NORMS = {"attn_q_norm": ("self_attn.q_norm", "head"), "attn_k_norm": ("self_attn.k_norm", "head")}
_GEMMA_NORMS = {
    "post_attention_norm": ("post_attention_layernorm", "hidden"),
    "ffn_norm": ("pre_feedforward_layernorm", "hidden"),
    "post_ffw_norm": ("post_feedforward_layernorm", "hidden"),
}


def _moe(router: str) -> dict[str, tuple[str, str]]:
    """The experts have no name in Transformers here, since the loader gives them to their layer itself."""
    return {
        "ffn_gate_inp": (router, "experts hidden"),
        "ffn_gate_exps": ("", "experts inner hidden"),
        "ffn_up_exps": ("", "experts inner hidden"),
        "ffn_down_exps": ("", "experts hidden inner"),
    }


class Architecture(NamedTuple):
    model_type: str
    model_class: str
    layer: dict[str, tuple[str, str]]
    # Whether the rows of a head's queries and keys alternate between its two halves, as llama.cpp's rotary takes them.
    interleaves_heads: bool = False
    # What has been added to the weights of the norms.
    norm_offset: int = 0


# GGUF calls Mistral and Mixtral "llama" too.
_MIXTRAL = Architecture("mixtral", "MixtralForCausalLM", _LAYER | _moe("block_sparse_moe.gate"), True)
_ARCHITECTURES = {
    "llama": Architecture("llama", "LlamaForCausalLM", _LAYER | _MLP, True),
    "granite": Architecture("granite", "GraniteForCausalLM", _LAYER | _MLP, True),
    "granitemoe": Architecture(
        "granitemoe", "GraniteMoeForCausalLM", _LAYER | _moe("block_sparse_moe.router.layer"), True
    ),
    "qwen2": Architecture("qwen2", "Qwen2ForCausalLM", _LAYER | _MLP),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM", _LAYER | _QK_NORMS | _MLP),
    "qwen3moe": Architecture("qwen3_moe", "Qwen3MoeForCausalLM", _LAYER | _QK_NORMS | _moe("mlp.gate")),
    "gemma": Architecture("gemma", "GemmaForCausalLM", _LAYER | _MLP, norm_offset=1),
    "gemma2": Architecture("gemma2", "Gemma2ForCausalLM", _LAYER | _GEMMA_NORMS | _MLP, norm_offset=1),
    "gemma3": Architecture("gemma3_text", "Gemma3ForCausalLM", _LAYER | _QK_NORMS | _GEMMA_NORMS | _MLP, norm_offset=1),
}


class Model:
    """A model's header. Its methods raise ValueError, with the reason alone, for a model that we cannot serve."""

    def __init__(self, metadata: dict[str, Any], tensors: dict[str, StoredTensor]) -> None:
        self._metadata, self._tensors = metadata, tensors
        self._name = str(metadata.get("general.architecture"))
        if self._name not in _ARCHITECTURES:
            raise ValueError(f"its architecture is {self._name}, but must be one of {', '.join(_ARCHITECTURES)}")
        experts = self._get("expert_count", 0)
        self.architecture = _MIXTRAL if self._name == "llama" and experts else _ARCHITECTURES[self._name]
        self._layers, self._heads = self._get("block_count"), self._get("attention.head_count")
        self._kv_heads = self._get("attention.head_count_kv", self._heads)
        head = self._get("attention.key_length", self._get("embedding_length") // self._heads)
        self._sizes = {
            "hidden": self._get("embedding_length"),
            "inner": self._get("expert_feed_forward_length", 0) or self._get("feed_forward_length"),
            "head": head,
            "queries": self._heads * head,
            "keys": self._kv_heads * head,
            "experts": experts,
            "vocabulary": self._tensor("token_embd.weight").shape[0],
        }

    def _get(self, key: str, default: Any = None) -> Any:
        value = self._metadata.get(f"{self._name}.{key}", default)
        if value is None:
            raise ValueError(f"it has no {self._name}.{key}")
        return value

    def _tensor(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise ValueError(f"it has no tensor {name}")
        return self._tensors[name]

    def names(self) -> dict[str, str]:
        """Each tensor's name in Transformers. It checks that the tensors are those of the architecture."""
        modules = {"token_embd": ("model.embed_tokens", "vocabulary hidden"), "output_norm": ("model.norm", "hidden")}
        if "output.weight" in self._tensors:
            modules["output"] = ("lm_head", "vocabulary hidden")
        for i in range(self._layers):
            for name, (module, axes) in self.architecture.layer.items():
                modules[f"blk.{i}.{name}"] = (module and f"model.layers.{i}.{module}", axes)
        names = {}
        for stem, (module, axes) in modules.items():
            shape = [self._sizes[axis] for axis in axes.split()]
            for kind in ("weight", "bias") if self._has_bias(stem) else ("weight",):
                tensor, expected = self._tensor(f"{stem}.{kind}"), shape if kind == "weight" else shape[:1]
                if tensor.shape != expected:
                    raise ValueError(f"{tensor.name} has the shape {tensor.shape}, but must have {expected}")
                names[tensor.name] = module and f"{module}.{kind}"
        if unknown := self._tensors.keys() - names.keys() - {"rope_freqs.weight"}:
            raise ValueError(f"it has a tensor {min(unknown)}, which cpu-ops does not know for {self._name}")
        return names

    def _has_bias(self, stem: str) -> bool:
        """Transformers has biases for all four projections of attention or for none, except in Qwen2."""
        projections = ("attn_q", "attn_k", "attn_v", *(() if self._name == "qwen2" else ("attn_output",)))
        return stem.endswith(projections) and (self._name == "qwen2" or "blk.0.attn_q.bias" in self._tensors)

    def config(self) -> dict[str, Any]:
        """What config.json would hold."""
        sizes = self._sizes
        if self._get("rope.dimension_count", sizes["head"]) != sizes["head"]:
            raise ValueError("its rotary embedding covers only a part of each head")
        config = {
            "model_type": self.architecture.model_type,
            "architectures": [self.architecture.model_class],
            "dtype": "bfloat16",
            "vocab_size": sizes["vocabulary"],
            "hidden_size": sizes["hidden"],
            "intermediate_size": sizes["inner"],
            "head_dim": sizes["head"],
            "num_hidden_layers": self._layers,
            "num_attention_heads": self._heads,
            "num_key_value_heads": self._kv_heads,
            "max_position_embeddings": self._get("context_length"),
            "rms_norm_eps": self._get("attention.layer_norm_rms_epsilon"),
            "rope_parameters": self._rope(),
            "attention_bias": self._has_bias("attn_output"),
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "bos_token_id": self._metadata.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": self._metadata.get("tokenizer.ggml.eos_token_id"),
            "pad_token_id": None,
        }
        if sizes["experts"]:
            config |= {"num_local_experts": sizes["experts"], "num_experts_per_tok": self._get("expert_used_count")}
        if self._name == "qwen3moe":
            config |= {"num_experts": sizes["experts"], "moe_intermediate_size": sizes["inner"], "norm_topk_prob": True}
        if self._name.startswith("granite"):
            config |= self._granite_multipliers()
        if self._name in ("gemma2", "gemma3"):
            config |= self._gemma_attention()
        return config

    def _granite_multipliers(self) -> dict[str, Any]:
        return {
            "attention_multiplier": self._get("attention.scale", self._sizes["head"] ** -0.5),
            "embedding_multiplier": self._get("embedding_scale", 1.0),
            "residual_multiplier": self._get("residual_scale", 1.0),
            "logits_scaling": self._get("logit_scale", 1.0),
        }

    def _gemma_attention(self) -> dict[str, Any]:
        # No file says that the 27B models scale their queries differently. They are known by their number of layers.
        is_27b = self._layers == (46 if self._name == "gemma2" else 62)
        window = self._get("attention.sliding_window", 4096 if self._name == "gemma2" else 0)
        period = self._get("attention.sliding_window_pattern", 2 if self._name == "gemma2" else 6) if window else 1
        slides = period if isinstance(period, list) else [(i + 1) % period > 0 for i in range(self._layers)]
        config = {
            "query_pre_attn_scalar": self._sizes["hidden"] // self._heads if is_27b else self._sizes["head"],
            "sliding_window": window or None,
            "layer_types": ["sliding_attention" if x else "full_attention" for x in slides],
            "attn_logit_softcapping": self._get("attn_logit_softcapping", 0) or None,
            "final_logit_softcapping": self._get("final_logit_softcapping", 0) or None,
        }
        if self._name == "gemma3":
            sliding = {"rope_type": "default", "rope_theta": self._get("rope.freq_base_swa", 10000.0)}
            config["rope_parameters"] = {"full_attention": self._rope(), "sliding_attention": sliding}
        return config

    def _rope(self) -> dict[str, Any]:
        theta, kind = self._get("rope.freq_base", 10000.0), self._get("rope.scaling.type", "none")
        if "rope_freqs.weight" in self._tensors:
            return {"rope_theta": theta, **self._llama3_scaling(theta)}
        if kind == "none":
            return {"rope_theta": theta, "rope_type": "default"}
        rope = {"rope_theta": theta, "rope_type": kind, "factor": self._get("rope.scaling.factor")}
        if kind == "yarn":
            rope["original_max_position_embeddings"] = self._get("rope.scaling.original_context_length")
            for name in ("beta_fast", "beta_slow"):
                rope |= {name: beta} if (beta := self._get(f"rope.scaling.yarn_{name}", 0)) else {}
        elif kind != "linear":
            raise ValueError(f"its rotary embedding is scaled by {kind}, which cpu-ops does not read")
        return rope

    def _llama3_scaling(self, theta: float) -> dict[str, Any]:
        """A file holds only the divisor of each frequency. This finds the parameters that give those."""
        divisors = self._tensors["rope_freqs.weight"].data().view(torch.float32)
        factor, context, low, high = divisors.max().item(), 8192, 1.0, 4.0
        turns = context / (2 * math.pi) * theta ** -(torch.arange(0, self._sizes["head"], 2) / self._sizes["head"])
        unscaled_share = ((turns - low) / (high - low)).clamp(0, 1)
        expected = 1 / (unscaled_share + (1 - unscaled_share) / factor)
        if divisors.shape != expected.shape or not torch.allclose(divisors, expected, rtol=1e-3):
            raise ValueError("rope_freqs.weight scales the rotary embedding otherwise than Llama 3 does")
        return {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": low,
            "high_freq_factor": high,
            "original_max_position_embeddings": context,
        }
