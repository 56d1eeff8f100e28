"""The runner's two shortcuts for decode: replaying the model, and reusing all that describes an unchanged batch."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.kv_connector import NO_OP_KV_CONNECTOR
from vllm.v1.worker.cpu.model_states.default import DefaultModelState
from vllm.v1.worker.cpu.standalone_model_runner import ExecuteModelState

from cpu_ops._replay import Recording
from cpu_ops._runtime import settings
from cpu_ops._runtime.library import ops
from cpu_ops._vllm_plugin.runner import replay
from cpu_ops._vllm_plugin.runner.sampler import Draw

_VllmRunner: Any = object  # Tells mypy that the mixin's base classes supply the members that it uses.


@dataclass(frozen=True)
class _DecodeBatch:
    """A batch that was replayed, and what stays the same for as long as its requests all go on decoding."""

    inputs: InputBatch
    scheduled_tokens: dict[str, int] | None  # None if it had drafts, after which no step is like it.
    recording: Recording
    draw: Draw | None  # None if a request needs more of the sampler than a draw.

    def is_continued_by(self, step: SchedulerOutput) -> bool:
        return (
            step.num_scheduled_tokens == self.scheduled_tokens
            and step.has_structured_output_requests == self.inputs.has_structured_output_reqs
            and not (step.scheduled_new_reqs or step.finished_req_ids or step.preempted_req_ids)
        )


class DecodeOverrides(_VllmRunner):
    model: Any
    execute_model_state: Any
    replaying: replay.ReplayingModel | None = None
    _batch: _DecodeBatch | None = None  # That of the latest step, if it was replayed.

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        self.replays = settings.replay() and not self.is_pooling_model
        if self.replays and (reason := replay.why_not(self.vllm_config)):
            replay.log_refusal(reason)
            self.replays = False
        super().load_model(*args, **kwargs)
        if self.replays:
            self.replaying = replay.ReplayingModel(self.called_model(), self.vllm_config)

    def forget_batch(self) -> None:
        """Makes the next step take the long way, even if its batch is unchanged."""
        self._batch = None

    def forget_recordings(self) -> None:
        self.forget_batch()
        if self.replaying:
            self.replaying.forget()

    def get_model(self) -> Any:
        """Whoever asks for the model, as `LLM.apply_model` does, may be about to replace its tensors."""
        self.forget_recordings()
        return super().get_model()

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self.forget_recordings()
        super().reload_weights(*args, **kwargs)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        self.forget_recordings()
        super().initialize_kv_cache(*args, **kwargs)

    def shutdown(self) -> None:
        self.replaying = self._batch = None
        super().shutdown()

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        if self._batch and self._batch.is_continued_by(scheduler_output) and self._has_plain_inputs():
            return self._continue_batch(self._batch, scheduler_output)
        self._batch = None
        if not self.replaying or kwargs.get("dummy_run") or not self._only_decodes(scheduler_output):
            return super().execute_model(scheduler_output, *args, **kwargs)

        with self.model_replaced(self.replaying):
            output = super().execute_model(scheduler_output, *args, **kwargs)
        if recording := self.replaying.latest:
            inputs = self.execute_model_state.input_batch
            masks_tokens = getattr(self, "masked_token_ids", None) is not None  # vLLM 0.34 has no such setting.
            draw = None if masks_tokens else self.sampler.draw_for(inputs)
            scheduled = dict(scheduler_output.num_scheduled_tokens) if inputs.num_tokens == inputs.num_reqs else None
            self._batch = _DecodeBatch(inputs, scheduled, recording, draw)
        return output

    def _only_decodes(self, step: SchedulerOutput) -> bool:
        """Whether every request of the step gets one token and its drafts, and has been through its prompt."""
        running, states = step.scheduled_cached_reqs, self.req_states
        tokens = step.total_num_scheduled_tokens - sum(map(len, step.scheduled_spec_decode_tokens.values()))
        if not 0 < tokens == len(running.req_ids) == len(step.num_scheduled_tokens):
            return False
        rows = [states.req_id_to_index[request] for request in running.req_ids]
        return bool((states.prefill_len_np[rows] <= running.num_computed_tokens).all())

    @contextlib.contextmanager
    def model_replaced(self, stand_in: Any) -> Iterator[None]:
        """vLLM calls `self.model` in the middle of `execute_model`, with no method round it that we could override."""
        model, self.model = self.model, stand_in
        try:
            yield
        finally:
            self.model = model

    def _has_plain_inputs(self) -> bool:
        """Whether `_continue_batch` does all that vLLM's `execute_model` would, for this model."""
        return (
            type(self.model_state) is DefaultModelState
            and self.model_state.rope_state is None
            and not self.uses_inputs_embeds
            and self.kv_connector is NO_OP_KV_CONNECTOR
        )

    @torch.inference_mode()
    def _continue_batch(self, batch: _DecodeBatch, step: SchedulerOutput) -> None:
        """Advances the tensors that the recording reads by one token, and replays it."""
        inputs, states, buffers = batch.inputs, self.req_states, self.input_buffers
        self.replaying.has_just_recorded = False  # type: ignore[union-attr]
        self.update_requests(step)
        ops._advance_decode.default(
            inputs.idx_mapping,
            states.num_computed_tokens,
            states.last_sampled_tokens,
            inputs.input_ids,
            inputs.positions,
            inputs.seq_lens,
        )
        tables = self.block_tables
        if tables.has_sliding_window_groups or any(step.scheduled_cached_reqs.new_block_ids):
            tables.gather_block_tables(inputs.idx_mapping, inputs.num_reqs, None, states.num_computed_tokens)
        tables.compute_slot_mappings(inputs.idx_mapping, inputs.query_start_loc, buffers.positions, inputs.num_tokens)
        self.execute_model_state = ExecuteModelState(inputs, batch.recording.replay()[0], step.finished_req_ids, None)

    def sample(self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: Any) -> Any:
        batch = self._batch
        if not batch or len(batch.recording.outputs) == 1:
            return super().sample(hidden_states, input_batch, grammar_output)
        logits = batch.recording.outputs[1]
        if batch.draw and grammar_output is None:
            output = batch.draw(logits)
            return output, output.num_sampled, output.num_rejected
        with self.model_replaced(_KnownLogits(logits)):
            return super().sample(hidden_states, input_batch, grammar_output)


@dataclass(frozen=True)
class _KnownLogits:
    """Stands in for a model whose LM head has already run."""

    logits: Tensor

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.logits
