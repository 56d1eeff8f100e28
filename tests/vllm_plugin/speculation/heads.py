"""Small random drafters with weights of their own. Each saves a checkpoint, and drafts in plain Transformers code."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import rms_norm

from tests.vllm_plugin.speculation.streams import save_model


class DraftModel:
    def __init__(self, folder):
        save_model(folder)
        self._model = save_model(folder / "draft", num_hidden_layers=1, hidden_size=64)
        self.config = {"method": "draft_model", "model": str(folder / "draft")}

    def draft(self, context, count):
        tokens = list(context)
        for _ in range(count):
            tokens.append(int(self._model(torch.tensor([tokens])).logits[0, -1].argmax()))
        return tokens[len(context) :]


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

    def draft(self, context, count):
        tokens = list(context)
        output = self._target(torch.tensor([tokens[:-1]]), output_hidden_states=True)
        states = self._from_target([x[0] for x in output.hidden_states])
        for _ in range(count):
            state = self._forward(self._target.model.embed_tokens(torch.tensor(tokens[1:])), states)[-1]
            states = torch.cat([states, state[None]])
            tokens.append(int(self._logits(state).argmax()))
        return tokens[len(context) :]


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
