"""Decides after each step what each request drafts."""

import time
from collections import Counter
from itertools import accumulate
from typing import Any, NamedTuple

from cpu_ops._vllm_plugin.speculation.acceptance import ANY_MODEL_GUESS, Acceptance
from cpu_ops._vllm_plugin.speculation.config import MOST_MODEL_DRAFTS
from cpu_ops._vllm_plugin.speculation.draft_model import ModelDrafter
from cpu_ops._vllm_plugin.speculation.drafts import Draft, FinishedStep
from cpu_ops._vllm_plugin.speculation.ngram import NgramDrafter
from cpu_ops._vllm_plugin.speculation.step_times import StepTimes

# The predictions are rough, so drafts must promise this much more than a plain step.
_LEAST_SPEED_UP = 1.02
_LEAST_CHANCE = 0.1

# Planning takes about 0.3 ms. So once nothing is worth drafting, for this many steps only a likely n-gram starts it.
_RESTING_STEPS = 7

# What a pass of the 4-bit copy is taken to cost before it has been timed, as a share of the target's step.
_COPY_COST = 0.42

# Up to 4 rows, the kernels unpack the copy's weights in registers, and take hardly longer than for one.
_MOST_HINTS = 3


class Speculator:
    """Drafts all that there is room for, with one drafter, as --speculative-config asks."""

    def __init__(self, ngram: NgramDrafter | None, model: ModelDrafter | None) -> None:
        self.ngram, self.model = ngram, model

    def add_request(self, row: int) -> None:
        if self.model:
            self.model.forget_requests()

    def propose(self, step: FinishedStep, drafts: list[Draft]) -> dict[int, list[int]]:
        """Takes an empty draft for each request that can use one. Returns the tokens to verify, by request's row."""
        if self.ngram and drafts:
            self.ngram.extend(drafts)
        if self.model:
            self.model.begin(step, drafts)
            while unfinished := [draft for draft in drafts if not draft.is_full]:
                self.model.extend(unfinished)
        return {draft.row: draft.tokens for draft in drafts}


class _Plan(NamedTuple):
    """How many guesses of each draft the next step verifies, and the tokens that it is expected to give."""

    counts: dict[int, int]
    tokens: float
    seconds: float

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class AdaptiveSpeculator(Speculator):
    """Drafts what is expected to give the most tokens a second, by measured acceptance and measured times.

    N-grams are free, so they come first. The model drafts for the requests that have no good one, if that pays, and
    stops once its guesses are unlikely to be reached. Its passes check poorer n-grams too, which saves some passes.
    Last, the least likely guesses of the batch are dropped, until the rest are worth their rows.

    Without n-grams it is CPU_OPS_SPECULATE=self, and every request drafts at least one token.
    """

    def __init__(self, runner: Any, ngram: NgramDrafter | None, model: ModelDrafter | None) -> None:
        super().__init__(ngram, model)
        self._history, self._lengths = runner.req_states.all_token_ids.numpy(), runner.req_states.total_len.numpy()
        self._acceptance = Acceptance()
        self._step_times, self._pass_times = StepTimes(row_cost=0.07), StepTimes(row_cost=0.12)
        # Ranks must agree on every pass of the model, and their clocks would not.
        self._uses_clock = not model or runner.parallel_config.tensor_parallel_size == 1
        self._unscored: dict[int, list[Draft]] = {}
        self._steps_to_skip = self._steps_to_rest = 0
        self._unseen_step: FinishedStep | None = None  # The latest, until a model that must see each has seen it.

    def add_request(self, row: int) -> None:
        super().add_request(row)
        self._acceptance.add_request(row)
        self._unscored.pop(row, None)

    def propose(self, step: FinishedStep, drafts: list[Draft]) -> dict[int, list[int]]:
        self._unseen_step = step if self.model and self.model.sees_steps else None
        guesses = self._decide(step, drafts)
        if self.model and self._unseen_step:
            self.model.begin(step, [])
        return guesses

    def _decide(self, step: FinishedStep, drafts: list[Draft]) -> dict[int, list[int]]:
        self._steps_to_skip -= 1
        if self._steps_to_skip >= 0 or not drafts:
            return {}
        for draft in drafts:
            for guess in self._unscored.pop(draft.row, ()):
                self._acceptance.score(guess, self._history[guess.row, guess.start : self._lengths[guess.row]])
        if self.ngram:
            self.ngram.extend(drafts)
        self._unscored |= {draft.row: [draft] for draft in drafts}

        self._steps_to_rest -= 1
        if self._steps_to_rest >= 0 and not self._likely_guesses(drafts):
            self._acceptance.forgive_model(drafts)
            return {}
        self._learn_time(step)
        plan = self._best_plan(drafts)
        if replacements := self.model and self._draft_with_model(self.model, drafts, plan):
            for draft in replacements:
                self._unscored[draft.row].append(draft)
            drafts = [self._unscored[draft.row][-1] for draft in drafts]
            plan = self._best_plan(drafts)

        if not self.ngram:
            return {draft.row: draft.tokens[: max(1, plan.counts.get(draft.row, 0))] for draft in drafts}
        # A pass whose guess was too unsure to send says nothing against the next one.
        self._steps_to_rest = 0 if plan.counts or replacements else _RESTING_STEPS
        if not plan.counts:
            self._steps_to_skip = len(drafts) // 2  # Deciding takes time for each request, so a crowd does it seldom.
        return {draft.row: draft.tokens[: plan.counts[draft.row]] for draft in drafts if draft.row in plan.counts}

    def _learn_time(self, step: FinishedStep) -> None:
        batch = step.batch
        self._requests, self._context = batch.num_reqs, int(batch.seq_lens.numpy().sum())
        if step.seconds and self._uses_clock:
            self._step_times.add(self._requests, self._context, batch.num_tokens - self._requests, step.seconds)

    def _likely_guesses(self, drafts: list[Draft]) -> list[tuple[float, int]]:
        """The chance of each, and the row of its request."""
        return [(x, draft.row) for draft in drafts for x in self._acceptance.chances(draft) if x >= _LEAST_CHANCE]

    def _best_plan(self, drafts: list[Draft]) -> _Plan:
        """A draft's chances only fall, so the likeliest guesses of the batch are always the starts of their drafts."""
        guesses = sorted(self._likely_guesses(drafts), reverse=True)
        seconds = self._step_times.predict(self._requests, self._context, len(guesses))
        tokens = list(accumulate((chance for chance, _ in guesses), initial=float(self._requests)))
        best = max(range(len(tokens)), key=lambda n: tokens[n] / seconds[n] / (_LEAST_SPEED_UP if n else 1))
        return _Plan(Counter(row for _, row in guesses[:best]), tokens[best], seconds[best])

    def _draft_with_model(self, model: ModelDrafter, ngrams: list[Draft], plan: _Plan) -> list[Draft]:
        """Returns new drafts for the requests on which the model does better than `plan`."""
        unsure = [draft for draft in ngrams if sum(self._acceptance.chances(draft)) < 1]
        if not unsure:
            return []
        rate = self._rate_with_model(unsure, self._best_plan([draft for draft in ngrams if draft not in unsure]))
        if self.ngram and rate < plan.rate * _LEAST_SPEED_UP:
            self._acceptance.forgive_model(unsure)
            return []

        active = drafts = [Draft(draft.row, draft.start, draft.room) for draft in unsure]
        while active:
            self._take_pass(model, active)
            active = self._worth_another_pass(active, sum(len(draft.tokens) for draft in drafts), rate)
        if self.ngram:
            self.ngram.extend(drafts)  # The model may have led into a quotation.
        return drafts

    def _take_pass(self, model: ModelDrafter, drafts: list[Draft]) -> None:
        start, context, rows = time.perf_counter(), sum(x.end for x in drafts), 0
        step, self._unseen_step = self._unseen_step, None
        if step:
            model.begin(step, drafts)
        elif model.sees_steps:
            model.extend(drafts)
        else:
            model.extend_with_hints(drafts, hints := self._hints(drafts))
            rows = sum(map(len, hints))
        is_typical = not (step and step.batch.has_prefill) and not (
            model.replaying and model.replaying.has_just_recorded
        )
        if self._uses_clock and is_typical:
            self._pass_times.add(len(drafts), context, rows, time.perf_counter() - start)

    def _hints(self, drafts: list[Draft]) -> list[list[int]]:
        """The n-gram guesses that a pass should check. One pays if its chance is above its row's share of the pass."""
        if not self.ngram or len(drafts) > 1:  # Each mix of lengths would need a recording.
            return [[] for _ in drafts]
        [draft] = drafts
        left = min(draft.room, MOST_MODEL_DRAFTS) - len(draft.tokens) - 1
        hint = Draft(draft.row, draft.end, min(left, _MOST_HINTS))
        self.ngram.extend([hint])
        seconds = self._pass_times.predict(1, draft.end, len(hint.tokens))
        gains = accumulate(self._acceptance.chances(hint), initial=1.0)
        rates = [tokens / taken for tokens, taken in zip(gains, seconds, strict=True)]
        return [hint.tokens[: rates.index(max(rates))]]

    def _pass_seconds(self, drafts: list[Draft]) -> float:
        if not self._pass_times.is_measured:
            self._pass_times.unit = _COPY_COST * self._step_times.unit
        return self._pass_times.predict(len(drafts), sum(draft.end for draft in drafts), 0)[0]

    def _rate_with_model(self, drafts: list[Draft], others: _Plan) -> float:
        """The tokens a second if the model drafts for these requests, with the best number of passes."""
        count, rows = len(drafts), sum(others.counts.values())
        seconds = self._step_times.predict(self._requests, self._context, rows + MOST_MODEL_DRAFTS * count)
        chance = sum(self._acceptance.rate(draft.row, ANY_MODEL_GUESS) for draft in drafts) / count
        tokens = accumulate((count * chance**k for k in range(1, MOST_MODEL_DRAFTS + 1)), initial=others.tokens)
        one_pass = self._pass_seconds(drafts)
        return max(x / (seconds[rows + k * count] + k * one_pass) for k, x in enumerate(tokens) if k)

    def _worth_another_pass(self, drafts: list[Draft], rows: int, rate: float) -> list[Draft]:
        """Those whose next guess pays for its row, if together they pay for the pass, at `rate` tokens a second."""
        seconds = self._step_times.predict(self._requests, self._context, rows + len(drafts))
        row_cost = rate * (seconds[-1] - seconds[rows]) / len(drafts)
        gains = {
            i: self._acceptance.chances(draft)[-1] * self._acceptance.rate(draft.row, ANY_MODEL_GUESS) - row_cost
            for i, draft in enumerate(drafts)
            if len(draft.tokens) < min(draft.room, MOST_MODEL_DRAFTS)
        }
        active = [drafts[i] for i, gain in gains.items() if gain > 0]
        return active if active and sum(max(0, x) for x in gains.values()) > rate * self._pass_seconds(active) else []
