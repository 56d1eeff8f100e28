"""The runner's two shortcuts for decode: replaying the model, and reusing all that describes an unchanged batch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.kv_connector import NO_OP_KV_CONNECTOR
from vllm.v1.worker.cpu.model_states.default import DefaultModelState
from vllm.v1.worker.cpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.cpu.standalone_model_runner import ExecuteModelState, StandaloneCPUModelRunner

from cpu_ops._replay import Recording
from cpu_ops._runtime.library import ops
from cpu_ops._vllm_plugin import follows
from cpu_ops._vllm_plugin.layers.attention.builder import MetadataBuilder
from cpu_ops._vllm_plugin.layers.recurrent import has_state, state
from cpu_ops._vllm_plugin.runner.recordings import ReplayingModel
from cpu_ops._vllm_plugin.runner.sampler import Draw, Sampler


@dataclass(frozen=True)
class DecodeBatch:
    """A batch that was replayed, and what stays the same for as long as its requests all go on decoding."""

    inputs: InputBatch
    scheduled_tokens: dict[str, int] | None  # None if no step can continue it the short way, as after drafts.
    recording: Recording
    logits: Tensor | None  # Where a replay leaves them, if the LM head is part of it.
    draw: Draw | None  # None if a request needs more of the sampler than a draw.

    def is_continued_by(self, step: SchedulerOutput) -> bool:
        return (
            step.num_scheduled_tokens == self.scheduled_tokens
            and step.has_structured_output_requests == self.inputs.has_structured_output_reqs
            and not (step.scheduled_new_reqs or step.finished_req_ids or step.preempted_req_ids)
        )


class Replayer:
    """Takes the runner's steps that only decode.

    Attributes:
        model: What the runner calls in such a step.
        batch: That of the latest step, if it was replayed. Setting it to None makes the next step take the long way.
    """

    def __init__(self, runner: StandaloneCPUModelRunner, model: Any, sampler: Sampler) -> None:
        self._runner, self._sampler = runner, sampler
        self.model = ReplayingModel(model, runner.vllm_config)
        self.batch: DecodeBatch | None = None
        self._has_state = has_state(runner.model_config)

    def forget(self) -> None:
        self.batch = None
        self.model.forget()

    def only_decodes(self, step: SchedulerOutput) -> bool:
        """Whether every request of the step gets one token and its drafts, and has been through its prompt."""
        running, states = step.scheduled_cached_reqs, self._runner.req_states
        tokens = step.total_num_scheduled_tokens - sum(map(len, step.scheduled_spec_decode_tokens.values()))
        if not 0 < tokens == len(running.req_ids) == len(step.num_scheduled_tokens):
            return False
        rows = [states.req_id_to_index[request] for request in running.req_ids]
        return bool((states.prefill_len_np[rows] <= running.num_computed_tokens).all())

    def remember(self, step: SchedulerOutput) -> None:
        """Called after a step that has taken the long way through `model`."""
        if self.model.latest and (executed := self._runner.execute_model_state):
            inputs = executed.input_batch
            draw = self._sampler.draw_for(inputs) if self._runner.masked_token_ids is None else None
            can_go_on = inputs.num_tokens == inputs.num_reqs and self._has_plain_inputs()
            scheduled = dict(step.num_scheduled_tokens) if can_go_on else None
            self.batch = DecodeBatch(inputs, scheduled, self.model.latest, self.model.latest_logits, draw)

    def continue_batch(self, step: SchedulerOutput) -> bool:
        """Runs the step the short way if its batch is the latest one, and returns whether it has."""
        # With new blocks, a recurrent state may move to another page.
        may_move = self._has_state and any(step.scheduled_cached_reqs.new_block_ids)
        if self.batch and self.batch.is_continued_by(step) and not may_move:
            self._advance(self.batch, step)
        else:
            self.batch = None
        return self.batch is not None

    def _has_plain_inputs(self) -> bool:
        """Whether `_advance` does all that vLLM's `execute_model` would, for this model."""
        runner = self._runner
        return (
            type(runner.model_state) in (DefaultModelState, MambaHybridModelState)
            and runner.kv_connector is NO_OP_KV_CONNECTOR
            # vLLM's subclasses change the batch at each step, as for Llama 4's attention in chunks.
            and all(
                x.backend.get_builder_cls() in (MetadataBuilder, state.MetadataBuilder)
                for groups in runner.attn_groups
                for x in groups
            )
        )

    @follows(
        "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner.execute_model",
        "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner.prepare_inputs",
        "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner.prepare_attn",
        "vllm.v1.worker.cpu.model_states.default:DefaultModelState.prepare_attn",
        "vllm.v1.worker.cpu.model_states.mamba_hybrid:MambaHybridModelState.preprocess_state",
    )
    @torch.inference_mode()
    def _advance(self, batch: DecodeBatch, step: SchedulerOutput) -> None:
        """Advances the tensors that the recording reads by one token, and replays it."""
        runner, inputs = self._runner, batch.inputs
        states, tables, positions = runner.req_states, runner.block_tables, runner.input_buffers.positions
        self.model.has_just_recorded = False
        runner.update_requests(step)
        ops._advance_decode.default(
            inputs.idx_mapping,
            states.num_computed_tokens,
            states.last_sampled_tokens,
            inputs.input_ids,
            inputs.positions,
            inputs.seq_lens,
        )
        if tables.has_sliding_window_groups or any(step.scheduled_cached_reqs.new_block_ids):
            tables.gather_block_tables(inputs.idx_mapping, inputs.num_reqs, None, states.num_computed_tokens)
        tables.compute_slot_mappings(inputs.idx_mapping, inputs.query_start_loc, positions, inputs.num_tokens)
        if runner.uses_inputs_embeds:
            runner.model_state.prepare_inputs_embeds({}, inputs, states)
        runner.model_state.prepare_inputs(inputs, states)  # Positions that have several axes.
        runner.execute_model_state = ExecuteModelState(inputs, batch.recording.replay()[0], step.finished_req_ids, None)
