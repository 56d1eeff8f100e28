"""Small random drafters with weights of their own. Each saves a checkpoint, and gives logits by Transformers."""

import copy
import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import rms_norm

from tests.vllm_plugin.checkpoints.gguf import models
from tests.vllm_plugin.speculation.streams import VOCABULARY, save_model
from tests.vllm_plugin.test_models import FAMILIES


class DraftModel:
    def __init__(self, folder):
        save_model(folder)
        self._model = save_model(folder / "draft", num_hidden_layers=1, hidden_size=64)
        self.config = {"method": "draft_model", "model": str(folder / "draft")}

    def logits(self, context, guesses):
        return self._model(torch.tensor([context + guesses])).logits[0, -1]


class _Head:
    """One decoder layer. At each position it takes the target's state, and the embedding of the next token."""

    def __init__(self, folder, family="llama"):
        self._target = save_model(folder, family, num_hidden_layers=3)
        self._width, config = self._target.config.hidden_size, copy.deepcopy(self._target.config)
        config.num_hidden_layers = 1
        if family == "qwen2":
            config.layer_types = config.layer_types[:1]
        self._body = transformers.AutoModel.from_config(config).eval()
        self._body.norm, self._layer = nn.Identity(), self._body.layers[0]

    def _norm(self, x):
        return rms_norm(x, [self._width], eps=self._body.config.rms_norm_eps)

    def _save(self, folder, fc, **config):
        self._body.config.update(config)
        self._body.config.save_pretrained(folder)
        save_file(self._layer.state_dict(prefix="layers.0.") | fc, folder / "model.safetensors")

    def _run_layer(self, x):
        return self._body(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]

    def _from_target(self, states):
        return states[-1]

    def _logits(self, state):
        return self._target.lm_head(state)

    def logits(self, context, guesses):
        output = self._target(torch.tensor([context[:-1]]), output_hidden_states=True)
        states = self._from_target([x[0] for x in output.hidden_states])
        for count in range(1 + len(guesses)):
            state = self._forward(self._target.model.embed_tokens(torch.tensor(context[1:] + guesses[:count])), states)[
                -1
            ]
            states = torch.cat([states, state[None]])
        return self._logits(state)


class Eagle(_Head):
    def __init__(self, folder):
        super().__init__(folder)
        self._layer.input_layernorm, self._fc = nn.Identity(), torch.randn(self._width, 2 * self._width) / 10
        self._save(folder / "head", {"fc.weight": self._fc}, architectures=["LlamaForCausalLM"])
        self.config = {"method": "eagle", "model": str(folder / "head")}

    def _forward(self, embeddings, states):
        return self._run_layer(torch.cat([embeddings, states], 1) @ self._fc.T)


class Eagle3(_Head):
    """Its attention reads the embedding beside the state, and its LM head has only the even tokens."""

    def __init__(self, folder):
        super().__init__(folder)
        attention, count = self._layer.self_attn, self._target.config.vocab_size // 2
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(attention, name, nn.Linear(2 * self._width, getattr(attention, name).out_features, bias=False))
        self._fc, self._lm_head = torch.randn(self._width, 3 * self._width) / 10, torch.randn(count, self._width)
        own = {"fc.weight": self._fc, "lm_head.weight": self._lm_head, "d2t": torch.arange(count)}
        own |= {name: torch.ones(self._width) for name in ("norm.weight", "layers.0.hidden_norm.weight")}
        layers = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
        self._save(folder / "head", own, architectures=["LlamaForCausalLMEagle3"], draft_vocab_size=count, **layers)
        self.config = {"method": "eagle3", "model": str(folder / "head")}

    def _from_target(self, states):
        return torch.cat(states[:3], 1) @ self._fc.T

    def _forward(self, embeddings, states):
        self._layer.input_layernorm.forward = lambda x: torch.cat([self._norm(embeddings)[None], self._norm(x)], 2)
        return self._run_layer(states)

    def _logits(self, state):
        logits = self._lm_head @ self._norm(state)
        return torch.stack([logits, logits - torch.inf], 1).flatten()


class Mtp(_Head):
    """MiMo's, which is in the target's checkpoint."""

    def __init__(self, folder):
        super().__init__(folder, "qwen2")
        self._fc, prefix = torch.randn(self._width, 2 * self._width) / 10, "model.mtp_layers.0."
        own = {f"{prefix}{name}_layernorm.weight": torch.ones(self._width) for name in ("token", "hidden", "final")}
        own |= self._layer.state_dict(prefix=prefix) | {f"{prefix}input_proj.weight": self._fc}
        save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors")
        mimo = {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | mimo))
        self.config = {"method": "mtp"}

    def _forward(self, embeddings, states):
        embeddings[0] = 0
        return self._norm(self._run_layer(torch.cat([self._norm(states), self._norm(embeddings)], 1) @ self._fc.T))


class PublishedMtp(_Head):
    """The head of a model of `models.MODELS`, which is added to the checkpoint in `folder`."""

    def __init__(self, name, target, folder):
        self._target, self._width, is_qwen = target, target.config.hidden_size, name.startswith("qwen")
        only_layer = {"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0}
        one_layer = models.build(name, num_hidden_layers=1, vocab_size=8, **only_layer)
        self._body, self._fc = one_layer.model, torch.randn(self._width, 2 * self._width) / 10
        self._norms = [copy.deepcopy(self._body.norm) for _ in range(2)]
        for norm in self._norms:
            models.shake(norm)

        one_layer.save_pretrained(folder / "layer")  # That gives its experts their published names.
        layer = {
            k.removeprefix("model.layers.0."): x
            for k, x in load_file(folder / "layer/model.safetensors").items()
            if ".layers." in k
        }
        shutil.rmtree(folder / "layer")
        prefix = "mtp." if is_qwen else f"model.layers.{target.config.num_hidden_layers}."
        names = (
            ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
            if is_qwen
            else ("enorm", "hnorm", "shared_head.norm", "eh_proj")
        )
        weights = (*(norm.weight.data for norm in (*self._norms, self._body.norm)), self._fc)
        own = {f"{prefix}{key}.weight": x for key, x in zip(names, weights, strict=True)}
        own |= {prefix + "layers.0." * is_qwen + key: x for key, x in layer.items()}
        save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors")
        models.edit_config(
            folder, {"mtp_num_hidden_layers" if name.startswith("qwen35") else "num_nextn_predict_layers": 1}
        )

    def _forward(self, embeddings, states):
        if not self._target.config.model_type.startswith("qwen"):  # vLLM gives the other heads no first token.
            embeddings[0] = 0
        return self._run_layer(torch.cat([self._norms[0](embeddings), self._norms[1](states)], 1) @ self._fc.T)


class Gemma4:
    """Transformers' own, with clusters of tokens in its LM head."""

    def __init__(self, folder):
        self._target = save_model(folder, "gemma4_text", vocab_size_per_layer_input=VOCABULARY)
        text = FAMILIES["gemma4_text"] | {
            "model_type": "gemma4_text",
            "vocab_size": VOCABULARY,
            "hidden_size": 64,
            "num_kv_shared_layers": 4,
        }
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        clusters = {"use_ordered_embeddings": True, "num_centroids": 16, "centroid_intermediate_top_k": 4}
        config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=96, **clusters)
        self._model = transformers.Gemma4AssistantForCausalLM(config).eval()
        self._model.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY))
        self._model.save_pretrained(folder / "drafter")
        self.config = {"model": str(folder / "drafter")}

    def logits(self, context, guesses):
        output = self._target(torch.tensor([context[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
        state, caches = output.hidden_states[-1][:, -1:], dict(output.shared_kv_states)
        caches["sliding_attention"] = [
            x[:, :, -self._target.config.sliding_window :] for x in caches["sliding_attention"]
        ]
        for token in (context[-1], *guesses):
            inputs = torch.cat([self._target.model.embed_tokens(torch.tensor([[token]])), state], -1)
            output = self._model(
                inputs_embeds=inputs, position_ids=torch.tensor([[len(context) - 1]]), shared_kv_states=caches
            )
            state = output.last_hidden_state
        logits = output.logits[0, 0]
        return logits.where(logits > logits.min(), torch.finfo().min)  # The tokens of the other clusters.


def assert_same_logits(drafter, passes):
    """Random heads are seldom right, so it is their logits that show whether they got the right states and caches."""
    some = passes[:: max(1, len(passes) // 60)]
    assert len(some) >= 10
    with torch.no_grad():
        errors = [
            (drafter.logits(context, guesses) - torch.tensor(found)).nan_to_num().abs().max()
            for context, guesses, found in some
        ]
    assert sorted(errors)[-2] < 1e-3, errors  # Rounding may break a tie between experts or clusters.
