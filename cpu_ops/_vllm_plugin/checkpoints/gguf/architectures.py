"""GGUF's architectures, as the configurations and tensor names of Transformers. The conventions are llama.cpp's."""

from typing import Any, NamedTuple

import torch

from cpu_ops._vllm_plugin.checkpoints.gguf import rotary, tensors
from cpu_ops._vllm_plugin.checkpoints.gguf.header import StoredTensor
from cpu_ops._vllm_plugin.checkpoints.gguf.keys import Keys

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


# GGUF calls Mistral "llama" too.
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
_WITH_EXPERTS = {
    "llama": Architecture("mixtral", "MixtralForCausalLM", _LAYER | _moe("block_sparse_moe.gate"), True),
    "granite": _ARCHITECTURES["granitemoe"],
}

# The models of vLLM's that can attend in both directions.
_BIDIRECTIONAL = ("llama", "qwen2", "qwen3", "gemma3_text")
# An NVFP4 checkpoint's scales for rounding the activations and the KV cache, which we keep more exactly.
_UNUSED_KINDS = ("input_scale", "k_scale", "v_scale")


class Model:
    """A model's header."""

    def __init__(self, metadata: dict[str, Any], stored: dict[str, StoredTensor]) -> None:
        self._name, self._tensors = str(metadata.get("general.architecture"))[:80], stored
        if self._name not in _ARCHITECTURES:
            raise ValueError(f"its architecture is {self._name}, but must be one of {', '.join(_ARCHITECTURES)}")
        self.keys = keys = Keys(metadata, self._name)
        experts = keys.integer("expert_count", 0, least=0, most=1024)
        self.architecture = (experts and _WITH_EXPERTS.get(self._name)) or _ARCHITECTURES[self._name]
        if bool(experts) != ("ffn_gate_inp" in self.architecture.layer):
            raise keys.error("expert_count", "0" if experts else "at least 1")
        self._layers, self._heads = keys.integer("block_count", most=1024), keys.integer("attention.head_count")
        self._kv_heads = keys.integer("attention.head_count_kv", self._heads)
        if self._heads % self._kv_heads:
            raise keys.error("attention.head_count_kv", f"a divisor of the {self._heads} heads")
        hidden = keys.integer("embedding_length")
        if (head := keys.integer("attention.key_length", hidden // self._heads)) % 2 or not head:
            raise ValueError(f"its heads have {head} elements, which the rotary embedding cannot pair")
        of_experts = self._name == "qwen3moe" and keys.integer("expert_feed_forward_length", 0, least=0)
        self._sizes = {
            "hidden": hidden,
            "inner": of_experts or keys.integer("feed_forward_length"),
            "head": head,
            "queries": self._heads * head,
            "keys": self._kv_heads * head,
            "experts": experts,
            "vocabulary": self._tensor("token_embd.weight").shape[0],
        }
        Keys(metadata, "prism.hadamard").refuse_unless({"version": None, "tied_output": False})
        keys.refuse_unless(
            dict.fromkeys(("attention.value_length", "attention.key_length_swa", "attention.value_length_swa"), head)
            | {"embedding_length_out": hidden, "nextn_predict_layers": 0, "classifier_free_guidance": False}
            | {"classifier.output_labels": [], "decision.labels": []}
        )
        keys.integer("expert_group_count", 0, least=0, most=1)

    def _tensor(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise ValueError(f"it has no tensor {name}")
        return self._tensors[name]

    def _check_shape(self, name: str, shape: list[int]) -> None:
        if (found := self._tensor(name).shape) != shape:
            raise ValueError(f"{name} has the shape {found}, but must have {shape}")

    def names(self) -> dict[str, str]:
        """The name in Transformers of each weight and bias. It checks that the tensors are the architecture's."""
        modules = {"token_embd": ("model.embed_tokens", "vocabulary hidden"), "output_norm": ("model.norm", "hidden")}
        if "output.weight" in self._tensors:
            modules["output"] = ("lm_head", "vocabulary hidden")
        for i in range(self._layers):
            for name, (module, axes) in self.architecture.layer.items():
                modules[f"blk.{i}.{name}"] = (module and f"model.layers.{i}.{module}", axes)
        names, others = {}, {"rope_freqs.weight"}
        for stem, (module, axes) in modules.items():
            shape = [self._sizes[axis] for axis in axes.split()]
            for kind in ("weight", "bias") if self._has_bias(stem) else ("weight",):
                self._check_shape(f"{stem}.{kind}", shape if kind == "weight" else shape[:1])
                names[f"{stem}.{kind}"] = module and f"{module}.{kind}"
            others |= {f"{stem}.{kind}" for kind in _UNUSED_KINDS}
            # NVFP4 keeps one factor for a matrix, or for each expert, outside its blocks.
            if f"{stem}.scale" in self._tensors and self._tensors[f"{stem}.weight"].type_name == "NVFP4":
                self._check_shape(f"{stem}.scale", shape[:-2] or [1])
                if not self._tensors[f"{stem}.scale"].floats().isfinite().all():
                    raise ValueError(f"{stem}.scale is not finite")
                others.add(f"{stem}.scale")
        if unknown := self._tensors.keys() - names.keys() - others:
            raise ValueError(f"it has a tensor {min(unknown)}, which cpu-ops does not know for {self._name}")
        return names

    def check_values(self, names: dict[str, str]) -> str:
        """Reads the tensors of `names`, and returns the dtype to serve them in."""
        stored = [self._tensors[name] for name in names]
        tensors.refuse_unwritten(stored)
        # Gemma's activations overflow float16.
        candidates = [torch.bfloat16] if self._name.startswith("gemma") else [torch.bfloat16, torch.float16]
        return str(tensors.narrowest_dtype(stored, candidates, self.architecture.norm_offset)).removeprefix("torch.")

    def _has_bias(self, stem: str) -> bool:
        """Transformers has biases for all four projections of attention or for none, except in Qwen2."""
        projections = ("attn_q", "attn_k", "attn_v", *(() if self._name == "qwen2" else ("attn_output",)))
        return stem.endswith(projections) and (self._name == "qwen2" or "blk.0.attn_q.bias" in self._tensors)

    def config(self) -> dict[str, Any]:
        """What config.json would hold, apart from the dtype and the special tokens."""
        keys, sizes = self.keys, self._sizes
        config = {
            "model_type": self.architecture.model_type,
            "architectures": [self.architecture.model_class],
            "vocab_size": sizes["vocabulary"],
            "hidden_size": sizes["hidden"],
            "intermediate_size": sizes["inner"],
            "head_dim": sizes["head"],
            "num_hidden_layers": self._layers,
            "num_attention_heads": self._heads,
            "num_key_value_heads": self._kv_heads,
            "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon", most=1),
            "attention_bias": self._has_bias("attn_output"),
            "tie_word_embeddings": "output.weight" not in self._tensors,
            **rotary.config(keys, sizes["head"], self._tensors.get("rope_freqs.weight")),
        }
        if self.architecture.model_type not in _BIDIRECTIONAL:
            keys.refuse_unless({"attention.causal": True})
        elif not keys.flag("attention.causal", True):
            config["is_causal"] = False
        if experts := sizes["experts"]:
            config |= {
                "num_local_experts": experts,
                "num_experts_per_tok": keys.integer("expert_used_count", most=experts),
            }
        if self._name == "qwen3moe":
            config |= {"num_experts": experts, "moe_intermediate_size": sizes["inner"], "norm_topk_prob": True}
        if self._name.startswith("granite"):
            config |= self._granite_multipliers()
        if self._name in ("gemma2", "gemma3"):
            config |= self._gemma_attention(config["rope_parameters"])
        return config

    def _granite_multipliers(self) -> dict[str, Any]:
        keys = self.keys
        if self._name == "granite":  # Here this key says whether there is a rotary embedding at all.
            keys.refuse_unless({"rope.scaling.finetuned": True})
        return {
            "attention_multiplier": keys.number("attention.scale", 0) or self._sizes["head"] ** -0.5,
            "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
            "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
            "logits_scaling": keys.number("logit_scale", 1.0, least=1e-6),
        }

    def _gemma_attention(self, rope: dict[str, Any]) -> dict[str, Any]:
        keys, is_second = self.keys, self._name == "gemma2"
        # No file says that the 27B models scale their queries differently. They are known by their number of layers.
        is_27b = self._layers == (46 if is_second else 62)
        window = keys.integer("attention.sliding_window", 4096 if is_second else 0, least=int(is_second))
        slides = self._sliding_layers(2 if is_second else 6) if window else [False] * self._layers
        config = {
            "query_pre_attn_scalar": self._sizes["hidden"] // self._heads if is_27b else self._sizes["head"],
            "sliding_window": window or None,
            "layer_types": ["sliding_attention" if x else "full_attention" for x in slides],
            "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0, least=0.01) if is_second else None,
            "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0 if is_second else 0) or None,
        }
        if is_second:
            keys.refuse_unless({"rope.freq_base_swa": rope["rope_theta"]})
            return config
        sliding = {"rope_type": "default", "rope_theta": rotary.base(keys, "rope.freq_base_swa")}
        return config | {"rope_parameters": {"full_attention": rope, "sliding_attention": sliding}}

    def _sliding_layers(self, default_period: int) -> list[Any]:
        """The file says it of each layer, or gives the period of those with full attention. With 0 there are none."""
        name = "attention.sliding_window_pattern"
        if isinstance(self.keys.raw(name), list):
            return self.keys.array(name, [bool, int], at_least=self._layers)[: self._layers]
        period = self.keys.integer(name, default_period, least=0)
        return [not period or (i + 1) % period > 0 for i in range(self._layers)]
