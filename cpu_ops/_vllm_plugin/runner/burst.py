"""Stands in for the scheduler during a burst: the decode steps that a batch takes before the runner returns.

A draw depends only on the request's seed and the position, so where a burst ends changes no bit.
"""

import dataclasses
import time

import numpy as np
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import LogprobsLists
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.sampler import SamplerOutput
from vllm.v1.worker.cpu.states import CPURequestState

from cpu_ops._vllm_plugin.patches.bursts import Allowance
from cpu_ops._vllm_plugin.runner.output import Output

# What a burst may add to the wait of a stream, a new request or an abort. The promise is 30 ms, and the rest is for a
# step that takes longer than expected.
_MOST_SECONDS = 0.025
_FADE = 0.8  # For each step since a slow one, it counts this much less.


class Pace:
    """Tells whether a burst has time for one more step. With drafts, steps vary, so it goes by the slowest of late."""

    def __init__(self) -> None:
        self._began = self._drafting = self._slowest = self._deadline = 0.0

    def note_drafting(self, seconds: float) -> None:
        self._drafting = seconds

    def begin_step(self) -> None:
        self._began = time.perf_counter()

    def has_time(self, *, is_first: bool, is_typical: bool) -> bool:
        """Called once a step has its tokens. One that made a recording is not typical."""
        now = time.perf_counter()
        if is_typical:
            self._slowest = max(self._drafting + now - self._began, _FADE * self._slowest)
        if is_first:
            self._deadline = now + _MOST_SECONDS
        return now + self._slowest < self._deadline


class Burst:
    """Collects the tokens of each step, and makes the next one.

    Attributes:
        has_ended: Whether the scheduler is needed: a request has stopped or failed, or has used up its slots.
    """

    def __init__(
        self, first: SchedulerOutput, allowance: Allowance, states: CPURequestState, stops: dict[int, frozenset[int]]
    ) -> None:
        """`stops` has the stop tokens of each row of `states`. The first step's tokens must not be in `states` yet."""
        self.allowance, self.steps, self.has_ended = allowance, 0, False
        names = list(first.num_scheduled_tokens)
        rows = [states.req_id_to_index[name] for name in names]
        left = np.minimum(states.max_seq_len[rows], states.max_model_len) - states.total_len.numpy()[rows]
        most = np.minimum(left, allowance.tokens).tolist()
        self._output = Output(names, [[] for _ in names], verified=[])
        ends = zip(self._output.sampled_token_ids, most, (stops[row] for row in rows), strict=True)
        self._requests = dict(zip(names, ends, strict=True))
        self._logprobs: list[LogprobsLists] = []
        self._logprob_rows: dict[str, list[int]] = {name: [] for name in names}
        # The runner's tables are up to date, so a later step needs to say only how many rows each request has.
        self._plain_step = SchedulerOutput.make_empty()
        self._plain_step.num_scheduled_tokens = dict.fromkeys(names, 1)
        self._plain_step.total_num_scheduled_tokens = len(names)
        self._plain_step.num_spec_tokens_to_schedule = first.num_spec_tokens_to_schedule

    def add(
        self, step: SchedulerOutput, batch: InputBatch, sampled: SamplerOutput, errors: dict[str, RequestError]
    ) -> None:
        """A request in `errors` gets nothing from this step."""
        new = dict(zip(batch.req_ids, sampled.sampled_token_ids.tolist(), strict=True))
        if drafts := step.scheduled_spec_decode_tokens:
            for tokens, kept in zip(new.values(), sampled.num_sampled.tolist(), strict=True):
                del tokens[kept:]
            assert self._output.verified is not None
            self._output.verified += ((name, len(guesses), len(new[name]) - 1) for name, guesses in drafts.items())
        if errors:
            new |= {name: [] for name in errors}
            self._output.errors, self.has_ended = errors, True
        for name, tokens in new.items():
            so_far, most, stops = self._requests[name]
            so_far += tokens
            if len(so_far) >= most or not stops.isdisjoint(tokens):
                self.has_ended = True
        if sampled.logprobs_tensors is not None:
            self._add_logprobs(sampled.logprobs_tensors.tolists(), batch, new)
        self.steps += 1

    def _add_logprobs(self, logprobs: LogprobsLists, batch: InputBatch, new: dict[str, list[int]]) -> None:
        """`logprobs` has a row for each row of logits, rejected drafts included."""
        starts = batch.cu_num_logits_np[:-1] + sum(len(earlier.logprobs) for earlier in self._logprobs)
        for (name, tokens), start in zip(new.items(), starts.tolist(), strict=True):
            self._logprob_rows[name] += range(start, start + len(tokens))
        self._logprobs.append(logprobs)

    def next_step(self, drafts: dict[str, list[int]]) -> SchedulerOutput:
        if not drafts:
            return self._plain_step
        counts = {name: 1 + len(drafts.get(name, ())) for name in self._requests}
        return dataclasses.replace(
            self._plain_step,
            num_scheduled_tokens=counts,
            total_num_scheduled_tokens=sum(counts.values()),
            scheduled_spec_decode_tokens=drafts,
        )

    def output(self) -> Output:
        if self._logprobs:
            rows = [row for own in self._logprob_rows.values() for row in own]
            ids, values, ranks = (np.concatenate([step[i] for step in self._logprobs])[rows] for i in range(3))
            starts = np.cumsum([0, *map(len, self._logprob_rows.values())]).tolist()
            self._output.logprobs = LogprobsLists(ids, values, ranks, starts)
        return self._output
