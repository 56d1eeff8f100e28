"""The drafters of --speculative-config that have weights and a KV cache of their own: a draft model, EAGLE and MTP.

Their layers share the target's block tables. So they follow it through every step, prefill included, and a block that
the prefix cache hands to another request has their keys and values too.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.compilation.backends import set_model_tag
from vllm.config import replace
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import get_draft_load_config

from cpu_ops._vllm_plugin import Wrapper, decisions, follows, logger
from cpu_ops._vllm_plugin.layers.attention.metadata import ReadRows
from cpu_ops._vllm_plugin.speculation.config import GEMMA4_METHOD, has_draft_checkpoint, method_of, our_mode
from cpu_ops._vllm_plugin.speculation.draft_model import ModelDrafter, concatenated_ranges
from cpu_ops._vllm_plugin.speculation.drafts import Draft, FinishedStep, Target
from cpu_ops._vllm_plugin.speculation.four_bits import FourBitCopy

# A pass with more tokens than this for each request is a prefill, whose size will not come again.
_MOST_REPLAYED_TOKENS = 16


class _LastTokens:
    """Makes a model give only the last hidden state of each request, so that its LM head runs on no others."""

    def __init__(self, model: Any) -> None:
        self.module = model
        self.weights: AbstractContextManager[Any] = nullcontext()  # Or a copy to run on.

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        # vLLM compiles parts of some LM heads, which cannot be done while recording.
        with torch.compiler.set_stance("force_eager"), self.weights:
            return self.module.compute_logits(hidden_states)

    def __call__(self, query_start_loc: Tensor, carried: Tensor | None = None, **arguments: Tensor) -> Tensor:
        """`carried` gets the states that an EAGLE head takes in its next pass."""
        with self.weights:
            output = self.module(inputs_embeds=None, **arguments)
        last = query_start_loc[1:] - 1
        for_logits, for_next_pass = output if isinstance(output, tuple) else (output, output)
        if carried is not None:
            carried.copy_(for_next_pass[last])
        return for_logits[last]


class _WithoutLogits(Wrapper):
    """For a pass that only fills the drafter's KV cache."""

    def __call__(self, **arguments: Tensor) -> Tensor:
        return self.wrapped(**arguments)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return hidden_states


class CheckpointDrafter(ModelDrafter):
    """A model of its own, with the target's vocabulary."""

    sees_steps = True

    def __init__(self, target: Target) -> None:
        runner = target.runner
        layers = runner.compilation_config.static_forward_context
        of_target = set(layers)
        self.module = self._load(runner.vllm_config, runner.model)
        for name in layers.keys() - of_target:
            layers[name].is_draft_layer = True
        super().__init__(target, _LastTokens(self.module), layers.keys() - of_target)
        self.copy = FourBitCopy()
        follower = _WithoutLogits(self._model)
        self._follower = target.replaying(follower) if target.replaying else follower
        self._skips_rows = target.is_one_graph(self.module)
        # A recording reads the same memory in every pass.
        self._last_rows = torch.zeros(runner.max_num_reqs, dtype=torch.int64)
        self._one_each = torch.arange(runner.max_num_reqs + 1, dtype=torch.int32)
        self._only_the_last = (self._one_each == runner.max_num_reqs).int()

    def take_new_weights(self) -> None:
        if self.copy.nbytes:
            self.copy.make(self.module)

    def forget_recordings(self) -> None:
        super().forget_recordings()
        if self.replaying:
            self._follower.forget()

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
        inputs = buffers.input_ids[:tokens], buffers.positions[:tokens], buffers.query_start_loc[:2]
        # vLLM would give this graph the key of the target's, if their configurations and classes were alike.
        keys = decisions.graph_keys(self._runner.vllm_config)
        keys["cpu_ops_draft"] = True
        with set_forward_context(None, self._runner.vllm_config, num_tokens=tokens):
            self._model(**self._arguments(np.zeros(1, np.int64), *inputs))
        del keys["cpu_ops_draft"]
        if self.copy.nbytes:  # Dynamo could not have traced it.
            self._model.weights = self.copy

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
        may_replay = (ends - starts).max() <= _MOST_REPLAYED_TOKENS
        if drafts:
            self._guess(drafts, self._run(rows, starts, ends, may_replay=may_replay)[drafting])
        else:
            self._call(self._follower if may_replay else self._model, rows, starts, ends, is_read=False)

    def _take_target_states(self, step: FinishedStep, tokens: np.ndarray) -> None:
        """`tokens` says which of the step's tokens the first pass runs."""

    def _read_rows(self, query_start_loc: Tensor, is_read: bool) -> ReadRows:
        """The last of each request. A graph must be given at least one, even if nothing is read."""
        if not self._skips_rows:
            return super()._read_rows(query_start_loc, is_read)
        requests = len(query_start_loc) - 1
        rows = self._last_rows[:requests]
        rows.numpy()[:] = query_start_loc.numpy()[1:] - 1
        return (
            ReadRows(rows, self._one_each[: requests + 1])
            if is_read
            else ReadRows(rows[-1:], self._only_the_last[-requests - 1 :])
        )

    def _arguments(self, rows: np.ndarray, input_ids: Tensor, positions: Tensor, starts: Tensor) -> dict[str, Tensor]:
        return super()._arguments(rows, input_ids, positions, starts) | {"query_start_loc": starts}


class EagleDrafter(CheckpointDrafter):
    """An EAGLE, EAGLE-3 or MTP head. At each position it takes a hidden state, and the token that came from that."""

    _token_shift = 1

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        runner: Any = target.runner
        spec = runner.vllm_config.speculative_config
        width = getattr(
            spec.draft_model_config.hf_config, "backbone_hidden_size", spec.draft_model_config.get_hidden_size()
        )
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
        self._pass(drafts)

    def _pass(self, drafts: list[Draft]) -> None:
        super().extend(drafts)

    def _take_target_states(self, step: FinishedStep, tokens: np.ndarray) -> None:
        states = step.hidden_states if self._auxiliary is None else self._auxiliary
        self._states[: len(tokens)] = states[torch.from_numpy(tokens)]

    def _arguments(self, rows: np.ndarray, input_ids: Tensor, positions: Tensor, starts: Tensor) -> dict[str, Tensor]:
        self._carried_places = {row: place for place, row in enumerate(rows.tolist())}
        states = {"hidden_states": self._states[: len(input_ids)], "carried": self._carried[: len(rows)]}
        return super()._arguments(rows, input_ids, positions, starts) | states


class Gemma4Drafter(EagleDrafter):
    """It has no KV cache. Each of its passes attends to what the target has computed, from the position after that."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._last_tokens: list[int] = [0]

    @follows("vllm.v1.worker.gpu.spec_decode.gemma4.speculator:Gemma4Speculator.load_draft_model")
    def _load(self, config: Any, target: nn.Module) -> nn.Module:
        from vllm.v1.worker.gpu.spec_decode.eagle.utils import maybe_share_target_embed

        spec, layers = config.speculative_config, config.compilation_config.static_forward_context
        with set_model_tag("eagle_head"):
            drafter: Any = get_model(
                vllm_config=replace(config, model_config=spec.draft_model_config),
                model_config=spec.draft_model_config,
                load_config=get_draft_load_config(config),
            )
        for attention in (layer.self_attn.attn for layer in drafter.model.layers):
            shared = layers[attention.kv_sharing_target_layer_name]
            attention._k_scale_float, attention._v_scale_float = shared._k_scale_float, shared._v_scale_float
        text_model: Any = getattr(target, "get_language_model", lambda: target)()
        maybe_share_target_embed(drafter, drafter.model, text_model.model)
        # With clusters of tokens, it reads only a few rows of its LM head.
        drafter.lm_head._cpu_skip_gemm_dispatch = drafter.masked_embedding is not None
        return drafter

    def begin(self, step: FinishedStep, drafts: list[Draft]) -> None:
        if not drafts:
            return
        batch = step.batch
        offsets = batch.query_start_loc_np[:-1]
        first = dict(zip(batch.idx_mapping_np.tolist(), offsets - batch.positions.numpy()[offsets], strict=True))
        self._take_target_states(step, np.array([first[draft.row] + draft.start - 2 for draft in drafts]))
        self._pass(drafts)

    def _pass(self, drafts: list[Draft]) -> None:
        self._last_tokens = [self._history[draft.row, draft.end - 1] for draft in drafts]
        rows, computed = np.array([(draft.row, draft.start - 1) for draft in drafts]).T.copy()
        self._guess(drafts, self._run(rows, computed - 1, computed))

    def _arguments(self, rows: np.ndarray, input_ids: Tensor, positions: Tensor, starts: Tensor) -> dict[str, Tensor]:
        input_ids.numpy()[:] = self._last_tokens
        return super()._arguments(rows, input_ids, positions.add_(1), starts)


class _KeepingAuxiliaryStates(Wrapper):
    """The target of an EAGLE-3 head, which also gives the states of a few of its layers. vLLM's runner takes none."""

    def __init__(self, target: Any, head: Any, combined: Tensor) -> None:
        super().__init__(target)
        self._head, self._combined = head, combined

    def __call__(self, **arguments: Any) -> Tensor:
        output, auxiliary = self.wrapped(**arguments)
        self._combined[: len(output)].copy_(self._head.combine_hidden_states(torch.cat(auxiliary, -1)))
        return output


def _found_head(target: Target) -> EagleDrafter | None:
    """Nobody has asked for it, so it must not keep the model from being served. Quantisers often mislabel a head."""
    layers = target.runner.compilation_config.static_forward_context
    of_target = set(layers)
    try:
        return EagleDrafter(target)
    except Exception as error:  # vLLM's loaders raise errors of every kind.
        logger.warning("The model's MTP head does not draft, because it does not load: %r", error)
        for name in layers.keys() - of_target:
            del layers[name]
        return None


def load(target: Target) -> CheckpointDrafter | None:
    config = target.runner.vllm_config
    if not (config.speculative_config and has_draft_checkpoint(config)):
        return None
    if our_mode(config):
        return _found_head(target)
    if method_of(config.speculative_config) == GEMMA4_METHOD:
        return Gemma4Drafter(target)
    return EagleDrafter(target) if config.speculative_config.uses_target_hidden_states else CheckpointDrafter(target)
