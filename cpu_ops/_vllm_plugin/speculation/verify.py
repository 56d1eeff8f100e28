"""The runner's part in speculation: it runs drafts through the model, and keeps those that the model also samples.

A row's logits do not depend on its batch, and a draw depends only on the request's seed and the position. So each row
is sampled just as it would be in a step of its own, and the output is that of decoding without drafts, bit for bit.
"""

import contextlib
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.cpu.input_batch import InputBatch

from cpu_ops._vllm_plugin.speculation import choice, config
from cpu_ops._vllm_plugin.speculation.checkpoints import CheckpointDrafter, EagleDrafter
from cpu_ops._vllm_plugin.speculation.draft_model import concatenated_ranges
from cpu_ops._vllm_plugin.speculation.drafts import Draft, FinishedStep
from cpu_ops._vllm_plugin.speculation.self_copy import SelfCopy
from cpu_ops._vllm_plugin.speculation.speculators import Speculator

_VllmRunner: Any = object  # Tells mypy that the mixin's base classes supply the members that it uses.


class SpeculationOverrides(_VllmRunner):
    speculator: Speculator | None = None
    _checkpoint: CheckpointDrafter | None = None
    _copy: SelfCopy | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scheduled = SchedulerOutput.make_empty()
        self._sampled: tuple[InputBatch, Tensor] | None = None  # The latest step, until drafts have been made for it.
        self._drafted_at = 0.0

    def load_draft_model(self) -> None:
        if config.has_draft_checkpoint(self.vllm_config):
            takes_states = self.vllm_config.speculative_config.uses_target_hidden_states
            self._checkpoint = (EagleDrafter if takes_states else CheckpointDrafter)(self)

    def get_draft_model(self) -> Any:
        return self._checkpoint and self._checkpoint.module

    def called_model(self) -> Any:
        return self._checkpoint.wrap_target(self.model) if self._checkpoint else self.model

    def start_speculating(self, free_bytes: int) -> None:
        if not self.is_pooling_model:
            self.speculator, self._copy = choice.choose(self, self._checkpoint, free_bytes)

    @torch.inference_mode()
    def profile_run(self, *args: Any, **kwargs: Any) -> None:
        super().profile_run(*args, **kwargs)
        if self._checkpoint:
            with self.compiling_draft():
                self._checkpoint.compile(self.max_num_tokens)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        if self.speculator and self.speculator.model:
            self.speculator.model.bind_kv_cache()

    def forget_recordings(self) -> None:
        super().forget_recordings()
        if self.speculator and self.speculator.model and self.speculator.model.replaying:
            self.speculator.model.replaying.forget()

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        if self._copy:
            self._copy.make()

    def shutdown(self) -> None:
        self.speculator = self._checkpoint = self._copy = self._sampled = None
        super().shutdown()

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs if self.speculator else ():
            self.speculator.add_request(self.req_states.req_id_to_index[request.req_id])  # type: ignore[union-attr]

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        self._scheduled, self._sampled = scheduler_output, None
        with self.model_replaced(self.called_model()) if self._checkpoint else contextlib.nullcontext():
            return super().execute_model(scheduler_output, *args, **kwargs)

    def prepare_inputs(self, scheduler_output: SchedulerOutput, *args: Any) -> InputBatch:
        """vLLM gives each request one row of logits. This adds the drafts to the inputs, with a row for each."""
        batch = super().prepare_inputs(scheduler_output, *args)
        if not (drafts := scheduler_output.scheduled_spec_decode_tokens):
            return batch
        counts = np.array([1 + len(drafts.get(request, ())) for request in batch.req_ids])
        firsts = batch.query_start_loc_np[1:] - counts
        input_ids, history = batch.input_ids.numpy(), self.req_states.all_token_ids.numpy()
        for request, row, first in zip(batch.req_ids, batch.idx_mapping_np, firsts, strict=True):
            if tokens := drafts.get(request):
                last = history[row, batch.positions.numpy()[first]]
                # The scheduler pads with -1, which is never sampled. Any token will do as its input.
                input_ids[first : first + 1 + len(tokens)] = [last, *(max(token, 0) for token in tokens)]
        batch.logits_indices = torch.from_numpy(concatenated_ranges(firsts, counts))
        batch.cu_num_logits_np = np.concatenate([[0], counts.cumsum()], dtype=np.int32)
        batch.cu_num_logits = torch.from_numpy(batch.cu_num_logits_np)
        batch.expanded_idx_mapping = torch.from_numpy(batch.idx_mapping_np.repeat(counts))
        batch.expanded_local_pos = torch.from_numpy(concatenated_ranges(0 * counts, counts).astype(np.int32))
        return batch

    def sample(self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: Any) -> Any:
        if grammar_output and (requests := len(grammar_output.structured_output_request_ids)):
            # The scheduler makes a mask for each draft that a request might have. vLLM's warm-up makes just one.
            self.structured_outputs_worker.mask_stride = len(grammar_output.grammar_bitmask) // requests
        output, *_ = super().sample(hidden_states, input_batch, grammar_output)
        self._sampled = input_batch, hidden_states
        if drafts := self._scheduled.scheduled_spec_decode_tokens:
            _keep_agreeing(output, input_batch, drafts)
        return output, output.num_sampled, output.num_rejected

    @torch.inference_mode()
    def take_draft_token_ids(self) -> DraftTokenIds | None:
        """The engine calls this after it has sent off a step's tokens, so drafting does not delay those."""
        if not self.speculator or not self._sampled:
            return None
        (batch, hidden_states), self._sampled = self._sampled, None
        is_typical = not batch.has_prefill and not (self.replaying and self.replaying.has_just_recorded)
        step = FinishedStep(batch, hidden_states, time.perf_counter() - self._drafted_at if is_typical else None)
        with self._obey_enforce_eager():
            by_row = self.speculator.propose(step, self._empty_drafts(batch))
        self._drafted_at = time.perf_counter()
        return DraftTokenIds([self.req_states.index_to_req_id[row] for row in by_row], list(by_row.values()))

    def _empty_drafts(self, batch: InputBatch) -> list[Draft]:
        """Returns one for each request that has been through its prompt, and may generate at least two more tokens."""
        states, rows = self.req_states, batch.idx_mapping_np
        columns = (states.total_len.numpy(), states.max_seq_len, states.num_computed_tokens_np, states.prefill_len_np)
        drafts = []
        for row, length, limit, computed, prefill in zip(
            rows.tolist(), *(x[rows].tolist() for x in columns), strict=True
        ):
            room = min(self._scheduled.num_spec_tokens_to_schedule, min(limit, self.max_model_len) - length - 1)
            # Fully sharded LoRA runs on vLLM's kernels, whose bits depend on the batch.
            is_sharded = self.lora_config and self.lora_config.fully_sharded_loras and self.lora_state.lora_ids[row]
            if room > 0 and computed >= prefill and not is_sharded:
                drafts.append(Draft(row, length, room))
        return drafts


def _keep_agreeing(output: Any, batch: InputBatch, drafts: dict[str, list[int]]) -> None:
    """Takes a sample for every row of logits. Each request keeps those that equal its drafts, and one more."""
    samples, starts = output.sampled_token_ids.view(-1).tolist(), batch.cu_num_logits_np.tolist()
    kept, rejected = output.num_sampled.tolist()[: batch.num_reqs], [0] * batch.num_reqs
    tokens = np.zeros((batch.num_reqs, 1 + max(map(len, drafts.values()))), np.int64)
    for place, request in enumerate(batch.req_ids):
        own = samples[starts[place] : starts[place + 1]]
        tokens[place, : len(own)] = own
        if guesses := drafts.get(request):
            agreeing = next((i for i, guess in enumerate(guesses) if guess != own[i]), len(guesses))
            kept[place], rejected[place] = agreeing + 1, len(guesses) - agreeing
    output.sampled_token_ids = torch.from_numpy(tokens)
    output.num_sampled, output.num_rejected = torch.tensor([kept, rejected], dtype=torch.int32)
