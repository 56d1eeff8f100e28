"""The drafters of --speculative-config that have weights and a KV cache of their own: a draft model, EAGLE and MTP.

Their layers share the target's block tables. So they follow it through every step, prefill included, and a block that
the prefix cache hands to another request has their keys and values too.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.compilation.backends import set_model_tag
from vllm.config import replace
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import get_draft_load_config

from cpu_ops._vllm_plugin import Wrapper, decisions, follows
from cpu_ops._vllm_plugin.speculation.config import has_draft_checkpoint
from cpu_ops._vllm_plugin.speculation.draft_model import ModelDrafter, concatenated_ranges
from cpu_ops._vllm_plugin.speculation.drafts import Draft, FinishedStep, Target

# A pass with more tokens than this for each request is a prefill, whose size will not come again.
_MOST_REPLAYED_TOKENS = 16


class _LastTokens:
    """Makes a model give only the last hidden state of each request, so that its LM head runs on no others."""

    def __init__(self, model: Any) -> None:
        self.module, self.compute_logits = model, model.compute_logits

    def __call__(self, query_start_loc: Tensor, carried: Tensor | None = None, **arguments: Tensor) -> Tensor:
        """`carried` gets the states that an EAGLE head takes in its next pass."""
        output, last = self.module(inputs_embeds=None, **arguments), query_start_loc[1:] - 1
        for_logits, for_next_pass = output if isinstance(output, tuple) else (output, output)
        if carried is not None:
            carried.copy_(for_next_pass[last])
        return for_logits[last]


class CheckpointDrafter(ModelDrafter):
    """A model of its own, with the target's vocabulary."""

    def __init__(self, target: Target) -> None:
        runner = target.runner
        layers = runner.compilation_config.static_forward_context
        of_target = set(layers)
        self.module = self._load(runner.vllm_config, runner.model)
        for name in layers.keys() - of_target:
            layers[name].is_draft_layer = True
        super().__init__(target, _LastTokens(self.module), layers.keys() - of_target)

    @follows("vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator:StandaloneARSpeculator.load_draft_model")
    def _load(self, config: Any, target: nn.Module) -> nn.Module:
        spec = config.speculative_config
        parallel = replace(spec.draft_parallel_config, rank=config.parallel_config.rank)
        own = {"model_config": spec.draft_model_config, "parallel_config": parallel, "quant_config": None}
        config = replace(spec.apply_draft_overrides(config), **own)
        with set_model_tag("draft_model"):
            return get_model(vllm_config=config, prefix="draft_model", load_config=get_draft_load_config(config))

    def wrap_target(self, target: Any) -> Any:
        """What the runner should call in place of its model."""
        return target

    @torch.inference_mode()
    def compile(self, tokens: int) -> None:
        """The attention layers still hold their placeholders, so this writes to no cache."""
        buffers = self._buffers
        buffers.query_start_loc[1] = tokens
        inputs = {"input_ids": buffers.input_ids[:tokens], "positions": buffers.positions[:tokens]}
        # vLLM would give this graph the key of the target's, if their configurations and classes were alike.
        keys = decisions.graph_keys(self._runner.vllm_config)
        keys["cpu_ops_draft"] = True
        with set_forward_context(None, self._runner.vllm_config, num_tokens=tokens):
            self._model(**inputs, **self._more(buffers.query_start_loc[:2]))
        del keys["cpu_ops_draft"]

    def begin(self, step: FinishedStep, drafts: list[Draft]) -> None:
        """One pass catches up on the tokens that the target has kept, and makes the first guesses."""
        batch = step.batch
        rows, offsets = batch.idx_mapping_np, batch.query_start_loc_np[:-1]
        starts = batch.positions.numpy()[offsets]
        ends = self._runner.req_states.num_computed_tokens_np[rows].astype(np.int64)
        places = {row: place for place, row in enumerate(rows.tolist())}
        drafting = [places[draft.row] for draft in drafts]
        ends[drafting] += 1 - self._token_shift  # The token that has just been sampled.
        self._take_target_states(step, concatenated_ranges(offsets, ends - starts))
        logits = self._run(rows, starts, ends, may_replay=(ends - starts).max() <= _MOST_REPLAYED_TOKENS)
        if drafts:
            self._guess(drafts, logits[drafting])

    def _take_target_states(self, step: FinishedStep, tokens: np.ndarray) -> None:
        """`tokens` says which of the step's tokens the first pass runs."""

    def _more(self, query_start_loc: Tensor) -> dict[str, Tensor]:
        return {"query_start_loc": query_start_loc}


class EagleDrafter(CheckpointDrafter):
    """An EAGLE, EAGLE-3 or MTP head. At each position it takes a hidden state, and the token that came from that."""

    _token_shift = 1

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        runner: Any = target.runner
        spec = runner.vllm_config.speculative_config
        width = spec.draft_model_config.get_hidden_size()
        self._states = torch.zeros(runner.max_num_tokens, width, dtype=runner.dtype)
        self._carried = torch.zeros(runner.max_num_reqs, width, dtype=runner.dtype)
        self._carried_places: dict[int, int] = {}  # By the request's row.
        self._auxiliary = torch.zeros_like(self._states) if spec.uses_aux_hidden_states else None

    def _load(self, config: Any, target: nn.Module) -> nn.Module:
        from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers
        from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

        if config.speculative_config.uses_aux_hidden_states:
            set_eagle3_aux_hidden_state_layers(target, config.speculative_config)
        return load_eagle_model(target, config)

    def wrap_target(self, target: Any) -> Any:
        return target if self._auxiliary is None else _KeepingAuxiliaryStates(target, self.module, self._auxiliary)

    def extend(self, drafts: list[Draft]) -> None:
        self._states[: len(drafts)] = self._carried[[self._carried_places[draft.row] for draft in drafts]]
        super().extend(drafts)

    def _run(self, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray, *, may_replay: bool = True) -> Tensor:
        self._carried_places = {row: place for place, row in enumerate(rows.tolist())}
        return super()._run(rows, starts, ends, may_replay=may_replay)

    def _take_target_states(self, step: FinishedStep, tokens: np.ndarray) -> None:
        states = step.hidden_states if self._auxiliary is None else self._auxiliary
        self._states[: len(tokens)] = states[torch.from_numpy(tokens)]

    def _more(self, query_start_loc: Tensor) -> dict[str, Tensor]:
        states, carried = self._states[: int(query_start_loc[-1])], self._carried[: len(query_start_loc) - 1]
        return super()._more(query_start_loc) | {"hidden_states": states, "carried": carried}


class _KeepingAuxiliaryStates(Wrapper):
    """The target of an EAGLE-3 head, which also gives the states of a few of its layers. vLLM's runner takes none."""

    def __init__(self, target: Any, head: Any, combined: Tensor) -> None:
        super().__init__(target)
        self._head, self._combined = head, combined

    def __call__(self, **arguments: Any) -> Tensor:
        output, auxiliary = self.wrapped(**arguments)
        self._combined[: len(output)].copy_(self._head.combine_hidden_states(torch.cat(auxiliary, -1)))
        return output


def load(target: Target) -> CheckpointDrafter | None:
    config = target.runner.vllm_config
    if not (config.speculative_config and has_draft_checkpoint(config)):
        return None
    return EagleDrafter(target) if config.speculative_config.uses_target_hidden_states else CheckpointDrafter(target)
