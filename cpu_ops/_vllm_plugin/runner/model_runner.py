"""The model runner. It extends vLLM's Triton-free one, and owns a replayer, a speculator and a sampler."""

import contextlib
import functools
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch
from vllm.v1.worker.cpu.kv_connector import NO_OP_KV_CONNECTOR
from vllm.v1.worker.cpu.sampler import SamplerOutput
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from cpu_ops._runtime import settings
from cpu_ops._vllm_plugin import decisions, follows, logger
from cpu_ops._vllm_plugin.layers.attention.builder import MetadataBuilder
from cpu_ops._vllm_plugin.layers.recurrent import has_state, state
from cpu_ops._vllm_plugin.patches.bursts import stop_tokens
from cpu_ops._vllm_plugin.runner import compilation, fingerprint, loading, logits_processors, prompt_embeddings
from cpu_ops._vllm_plugin.runner.burst import Burst, Pace
from cpu_ops._vllm_plugin.runner.connector_hooks import ConnectorHooks
from cpu_ops._vllm_plugin.runner.failures import Failures
from cpu_ops._vllm_plugin.runner.recordings import ReplayingModel, log_no_replay
from cpu_ops._vllm_plugin.runner.replayer import Replayer
from cpu_ops._vllm_plugin.runner.sampler import Draw, Sampler, tokenless_rows
from cpu_ops._vllm_plugin.speculation import checkpoints, choice, verify
from cpu_ops._vllm_plugin.speculation.drafts import FinishedStep, Target
from cpu_ops._vllm_plugin.speculation.speculators import Speculator

# vLLM warms up on its largest batch, which takes minutes on a CPU. A small batch compiles the same graph, but it must
# not be tiny, because Inductor decides from the first batch which of its own loops are worth threads.
_WARM_UP_TOKENS = 64
_WARM_UP_REQUESTS = 2

_Builder = TypeVar("_Builder")


class ModelRunner(StandaloneCPUModelRunner):
    sampler: Sampler | None  # Pooling models have none, and nor do pipeline ranks before the last.

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.replayer: Replayer | None = None
        self.speculator: Speculator | None = None
        self._called_model: Any = None  # What a step calls: the model, or a wrapper round it.
        self._may_skip_rows = False
        self._draft_checkpoint: checkpoints.CheckpointDrafter | None = None
        self._custom_processors: list[Any] = []
        self._scheduled = SchedulerOutput.make_empty()
        self._sampled: tuple[InputBatch, Tensor] | None = None  # The latest step, until drafts have been made for it.
        self._drafted_at = 0.0
        self._failures = Failures()
        self._only_decodes = False  # Of the latest step.
        self._stop_tokens: dict[int, frozenset[int]] = {}  # By the request's row.
        self._pace = Pace()

    # Starting

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        config = self.vllm_config
        with loading.building(config):
            super().load_model(*args, **kwargs)
            self._called_model = compilation.compiled(self.model, config)
            replays = self._can_replay()
            feeds_a_head = config.speculative_config and config.speculative_config.uses_target_hidden_states
            self._may_skip_rows = compilation.is_one_graph(self._called_model) and not feeds_a_head
            self._draft_checkpoint = checkpoints.load(self._as_target(replays))
        if self._draft_checkpoint:
            self._called_model = self._draft_checkpoint.wrap_target(self._called_model)
        # A draft model may share weights with its target, so the two are packed together.
        models = nn.ModuleList([self.model, draft]) if (draft := self.get_draft_model()) else self.model
        loading.take_over(models, config)
        decisions.graph_keys(config)["cpu_ops_model"] = fingerprint.of(models)

        if self.sampler and replays:
            self.replayer = Replayer(self, self._called_model, self.sampler)
            if cause := decisions.of(config)["against_bursts"]:
                logger.info("Decode steps do not run in bursts, because of %s", cause)
        if self.is_last_pp_rank and logits_processors.are_used(self.model_config):
            self._custom_processors = logits_processors.build(config, self.req_states)
        if self.sampler:
            self.sampler.logits_processors += self._custom_processors
        if self.model_config.enable_prompt_embeds:
            prompt_embeddings.enable(self)

    def _can_replay(self) -> bool:
        if not settings.replay() or self.is_pooling_model:
            return False
        if cause := decisions.of(self.vllm_config)["against_replay"]:
            log_no_replay(f"of {cause}")
        elif not (is_compiled := compilation.is_compiled(self._called_model)):
            log_no_replay("the model is not compiled")
        return not cause and is_compiled

    def _as_target(self, replays: bool) -> Target:
        replaying = functools.partial(ReplayingModel, config=self.vllm_config, kind="Draft") if replays else None
        return Target(self, self._called_model, replaying, Draw, compilation.is_one_graph)

    def start_speculating(self, free_bytes: int) -> None:
        """Called once the model is loaded. `free_bytes` is the memory that is not yet spoken for."""
        if not self.is_pooling_model:
            self.speculator = choice.choose(self._as_target(bool(self.replayer)), self._draft_checkpoint, free_bytes)

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Lowers the limits from which vLLM sizes its warm-up batches, and lets it load a saved graph."""
        scheduler = self.scheduler_config
        limits = self.max_num_tokens, self.max_num_reqs, scheduler.max_num_seqs
        small = _WARM_UP_TOKENS, _WARM_UP_REQUESTS, _WARM_UP_REQUESTS
        self.max_num_tokens, self.max_num_reqs, scheduler.max_num_seqs = map(min, limits, small)
        try:
            with compilation.starting(), self._obeying_enforce_eager():
                yield
        finally:
            self.max_num_tokens, self.max_num_reqs, scheduler.max_num_seqs = limits

    def warming_up_model(self) -> None:
        with self.warming_up():
            try:
                super().warming_up_model()
            except compilation.TRACING_ERRORS as error:
                compilation.give_up(self._called_model)
                super().warming_up_model()  # If the cause is a missing kernel, this names it.
                logger.warning("The model is not compiled, because it cannot be traced: %s", error)
            if self._draft_checkpoint:
                self._draft_checkpoint.compile(self.max_num_tokens)

    def try_a_step(self) -> None:
        """Runs a model that is not compiled, so that one which lacks a kernel fails now and not at a request."""
        if not compilation.is_compiled(self._called_model):
            self._dummy_run(min(_WARM_UP_REQUESTS, self.max_num_tokens))

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        self._forget_recordings()
        super().initialize_kv_cache(*args, **kwargs)
        if self.kv_connector is not NO_OP_KV_CONNECTOR:
            self.kv_connector = ConnectorHooks(self.kv_connector, self.vllm_config)  # type: ignore[assignment]
        if self.speculator and self.speculator.model:
            self.speculator.model.bind_kv_cache()

    # A step

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        """The first half of a step: prepares the batch and runs the model."""
        self._only_decodes = bool(self.replayer and self.replayer.only_decodes(scheduler_output))
        return self._run_model(scheduler_output, *args, **kwargs)

    def _run_model(self, step: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        self._pace.begin_step()
        self._scheduled, self._sampled = step, None
        if self.replayer and self.replayer.continue_batch(step):
            return None
        replayer = self.replayer if self._only_decodes else None
        with self._obeying_enforce_eager(), self._model_replaced(replayer.model if replayer else self._called_model):
            output = super().execute_model(step, *args, **kwargs)
        if replayer:
            replayer.remember(step)
        return output

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        if scheduler_output.scheduled_new_reqs:
            for processor in self._custom_processors:
                processor.apply_staged_writes()
        for request in scheduler_output.scheduled_new_reqs:
            row = self.req_states.req_id_to_index[request.req_id]
            if request.sampling_params:
                self._stop_tokens[row] = stop_tokens(request.sampling_params)
            if self.speculator:
                self.speculator.add_request(row)

    def prepare_inputs(self, scheduler_output: SchedulerOutput, batch_req_state: BatchReqState) -> InputBatch:
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        if drafts := scheduler_output.scheduled_spec_decode_tokens:
            verify.add_drafts(batch, drafts, self.req_states)
            for recurrent in self._builders(state.MetadataBuilder):
                recurrent.drafts = np.diff(batch.cu_num_logits_np) - 1
        if batch.has_prefill and self._reads_only_logits(batch):
            for builder in self._builders(MetadataBuilder):
                builder.read_rows = batch.logits_indices
        return batch

    def _builders(self, kind: type[_Builder]) -> list[_Builder]:
        builders = (group.get_metadata_builder() for groups in self.attn_groups for group in groups)
        return [builder for builder in builders if isinstance(builder, kind)]

    @follows("vllm.v1.worker.cpu.logprob:CPUPromptLogprobsWorker.add_request")
    def _reads_only_logits(self, batch: InputBatch) -> bool:
        """Whether the hidden states of the other rows will go unread. Poolers and prompt logprobs read them all."""
        scorer = self.prompt_logprobs_worker
        if not scorer or not self._may_skip_rows:
            return False
        return not (scorer.token_id_scores or scorer.uses_prompt_logprobs[batch.idx_mapping_np].any())

    def _set_active_loras(self, of_logits: Any, of_tokens: Any, adapters: set[LoRARequest], *args: Any) -> None:
        """A request whose adapter does not load runs this step without one, and then fails."""
        if failed := self._failures.load_adapters(self.lora_manager, adapters, self.lora_state.lora_requests):
            of_logits, of_tokens = (tuple(0 if x in failed else x for x in ids) for ids in (of_logits, of_tokens))
        super()._set_active_loras(of_logits, of_tokens, set(), *args)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> ModelRunnerOutput | None:
        """The second half of a step: runs the LM head and the sampler. If it may, it goes on to more steps."""
        with self._obeying_enforce_eager():
            if self._only_decodes and (allowance := getattr(self._scheduled, "allowance", None)):
                return self._take_burst(Burst(self._scheduled, allowance, self.req_states, self._stop_tokens))
            return self._failures.report(super().sample_tokens(grammar_output))

    @follows("vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner.sample_tokens")
    @torch.inference_mode()
    def _take_burst(self, burst: Burst) -> ModelRunnerOutput:
        agree = get_tp_group().broadcast_object  # Whatever depends on a clock, the first rank decides for all.
        while True:
            executed: Any = self.execute_model_state
            self.execute_model_state = None
            batch, hidden_states = executed[:2]
            sampled, kept, rejected = self.sample(hidden_states, batch, None)
            tokens = sampled.sampled_token_ids
            self.postprocess_sampled(batch.idx_mapping, tokens, kept, rejected, batch.query_start_loc)
            burst.add(self._scheduled, batch, sampled, self._failures.take())
            has_time = self._pace.has_time(is_first=burst.steps == 1, is_typical=not self._has_just_recorded())
            if burst.has_ended or not agree(has_time):
                return burst.output()
            self._run_model(burst.next_step(agree(self._draft(burst.allowance.drafts)) if self.speculator else {}))

    def pool(self) -> Any:
        return self._failures.report(super().pool())

    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        if grammar_output and grammar_output.structured_output_request_ids and self.structured_outputs_worker:
            # The scheduler makes a mask for each draft that a request might have. vLLM's warm-up makes just one.
            masks, requests = grammar_output.grammar_bitmask, grammar_output.structured_output_request_ids
            self.structured_outputs_worker.mask_stride = len(masks) // len(requests)
        output, tokenless = self._sample_each_row(hidden_states, input_batch, grammar_output)
        self._sampled = input_batch, hidden_states
        if tokenless:
            self._failures.note_tokenless(tokenless, input_batch, output.num_sampled.tolist())
        if drafts := self._scheduled.scheduled_spec_decode_tokens:
            verify.keep_agreeing(output, input_batch, drafts, tokenless)
            for recurrent in self._builders(state.MetadataBuilder):
                recurrent.keep_drafts(output.num_rejected.numpy())
        return output, output.num_sampled, output.num_rejected

    def _sample_each_row(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> tuple[SamplerOutput, dict[int, bool]]:
        """Returns the samples, and the rows that had no token to sample."""
        assert self.sampler
        batch = self.replayer.batch if self.replayer else None
        if not batch or batch.logits is None:
            return super().sample(hidden_states, input_batch, grammar_output)[0], self.sampler.tokenless
        if batch.draw and grammar_output is None:
            output = batch.draw(batch.logits)
            return output, tokenless_rows(output.sampled_token_ids, batch.logits)
        with self._model_replaced(SimpleNamespace(compute_logits=lambda _: batch.logits)):  # The head has run.
            return super().sample(hidden_states, input_batch, grammar_output)[0], self.sampler.tokenless

    @torch.inference_mode()
    def take_draft_token_ids(self) -> DraftTokenIds:
        """The engine calls this after it has sent off a step's tokens, so drafting does not delay those."""
        with self._obeying_enforce_eager():
            drafts = self._draft(self._scheduled.num_spec_tokens_to_schedule)
        return DraftTokenIds(list(drafts), list(drafts.values()))

    def _draft(self, most: int) -> dict[str, list[int]]:
        """The guesses of each request that has any, for the step after the latest."""
        if not self.speculator or not self._sampled:
            return {}
        start = time.perf_counter()
        (batch, hidden_states), self._sampled = self._sampled, None
        is_typical = not batch.has_prefill and not self._has_just_recorded()
        step = FinishedStep(batch, hidden_states, start - self._drafted_at if is_typical else None)
        by_row = self.speculator.propose(step, verify.empty_drafts(batch, self.req_states, most, self._state_period()))
        self._drafted_at = time.perf_counter()
        self._pace.note_drafting(self._drafted_at - start)
        return {self.req_states.index_to_req_id[row]: tokens for row, tokens in by_row.items() if tokens}

    def _state_period(self) -> int | None:
        """The prefix cache keeps a recurrent state as it is after each this many tokens."""
        return (
            self.cache_config.mamba_block_size
            if self.cache_config.enable_prefix_caching and has_state(self.model_config)
            else None
        )

    def _has_just_recorded(self) -> bool:
        return bool(self.replayer and self.replayer.model.has_just_recorded)

    def _obeying_enforce_eager(self) -> contextlib.AbstractContextManager[Any]:
        """vLLM would still compile helpers, such as the grouped top-k router, and so need a C++ compiler."""
        return torch.compiler.set_stance("force_eager") if self.model_config.enforce_eager else contextlib.nullcontext()

    @contextlib.contextmanager
    def _model_replaced(self, stand_in: Any) -> Iterator[None]:
        """vLLM calls `self.model` in the middle of its methods, with none round the call that we could override."""
        model, self.model = self.model, stand_in
        try:
            yield
        finally:
            self.model = model

    # Whatever may replace a tensor that a recording reads

    def _forget_recordings(self) -> None:
        if self.replayer:
            self.replayer.forget()
        if self.speculator and self.speculator.model:
            self.speculator.model.forget_recordings()

    def get_model(self) -> nn.Module:
        """Whoever asks for the model, as `LLM.apply_model` does, may be about to replace its tensors."""
        self._forget_recordings()
        return super().get_model()

    def get_draft_model(self) -> nn.Module | None:
        return self._draft_checkpoint.module if self._draft_checkpoint else None

    def take_new_weights(self) -> None:
        """Called once weights have been reloaded."""
        loading.finish_weights(self.get_model())
        if self.speculator and self.speculator.model:
            self.speculator.model.take_new_weights()

    def add_lora(self, lora_request: LoRARequest) -> bool:
        if self.replayer:
            self.replayer.batch = None  # This may take an adapter of the running batch out of its slot.
        return super().add_lora(lora_request)

    def remove_lora(self, lora_id: int) -> bool:
        if self.replayer:
            self.replayer.batch = None
        return super().remove_lora(lora_id)

    def shutdown(self) -> None:
        self.replayer = self.speculator = self._called_model = self._draft_checkpoint = self._sampled = None
        super().shutdown()
