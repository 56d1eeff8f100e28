"""Lets the runner take a burst of decode steps for one step of the scheduler. runner/burst.py is the other half.

The scheduler reserves KV slots for the burst, and tells the runner how far it may go. Afterwards it takes each
request's tokens as if one step had given them all.
Way out: vLLM's scheduler hands out several steps at a time.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from cpu_ops._vllm_plugin import decisions, follows
from cpu_ops._vllm_plugin.patches.mechanism import Patch

_SLOTS = 64  # For each request. By then the scheduler's share of the time is small, however short a step is.


class Allowance(NamedTuple):
    """What a burst may take. A step that can start one has this as its attribute `allowance`.

    Attributes:
        tokens: The burst must end once it has given a request this many.
        drafts: The most that a request may have in one step.
    """

    tokens: int
    drafts: int


@follows("vllm.v1.core.sched.utils:check_stop")
def stop_tokens(sampling: Any) -> frozenset[int]:
    eos = () if sampling.eos_token_id is None else (sampling.eos_token_id,)
    return frozenset((*eos, *sampling.stop_token_ids_set))


def _needs_the_scheduler_at_each_token(request: Any) -> bool:
    return bool(
        request.is_prefill_chunk
        or request.use_structured_output
        or request.resumable
        or request.sampling_params.repetition_detection
    )


def _has_blocks_to_spare(scheduler: Any) -> bool:
    """Whether every running request can have its slots, so that a burst never preempts one."""
    cache, slots = scheduler.kv_cache_manager, 1 + scheduler.num_spec_tokens + scheduler.num_lookahead_tokens + _SLOTS
    blocks = sum(-(-slots // group.block_size) for group in cache.coordinator.single_type_managers)
    return cache.block_pool.get_num_free_blocks() >= blocks * len(scheduler.running)


def _allowance(scheduler: Any, step: Any) -> Allowance:
    slots = _SLOTS
    if scheduler.need_mamba_block_aligned_split:
        # The prefix cache keeps a recurrent state as it is at the end of a block. Only the scheduler starts the next.
        sizes = {group.block_size for group in scheduler.kv_cache_manager.coordinator.single_type_managers}
        slots = min(slots, *(-request.num_computed_tokens % size for request in scheduler.running for size in sizes))
    spec = scheduler.vllm_config.speculative_config
    rows = scheduler.max_num_scheduled_tokens // len(scheduler.running)
    rows -= spec.max_num_new_slots_for_drafting if spec else 0
    drafts = max(0, min(step.num_spec_tokens_to_schedule, rows - 1))
    return Allowance(1 + slots - drafts, drafts)


def _reserving(stock: Callable[..., Any]) -> Callable[..., Any]:
    def schedule(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            decisions.of(self.vllm_config)["against_bursts"]
            or not self.running
            or any(map(_needs_the_scheduler_at_each_token, self.running))
            or not _has_blocks_to_spare(self)
        ):
            return stock(self, *args, **kwargs)
        self.num_lookahead_tokens += _SLOTS
        try:
            step = stock(self, *args, **kwargs)
        finally:
            self.num_lookahead_tokens -= _SLOTS
        if step.num_scheduled_tokens:
            step.allowance = _allowance(self, step)
        return step

    return schedule


def _count_drafts(scheduler: Any, verified: list[tuple[str, int, int]]) -> Any:
    """Returns the statistics of speculation. Each item has a request, and one step's drafted and accepted tokens."""
    statistics, is_detailed = None, scheduler.spec_decode_metrics_level == "detailed"
    for name, drafted, accepted in verified:
        statistics = scheduler.make_spec_decoding_stats(statistics, drafted, accepted, drafted)
        if (request := scheduler.requests.get(name)) and request.spec_decode_metrics:
            request.spec_decode_metrics.observe(drafted, accepted, drafted, is_detailed)
    return statistics


def _taking_bursts(stock: Callable[..., Any]) -> Callable[..., Any]:
    @follows("vllm.v1.core.sched.scheduler:Scheduler.update_from_output")
    def update_from_output(self: Any, step: Any, output: Any) -> Any:
        if (verified := getattr(output, "verified", None)) is None:
            return stock(self, step, output)
        for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
            if request := self.requests.get(name):  # It may have been aborted meanwhile.
                request.num_computed_tokens += len(tokens) - step.num_scheduled_tokens[name]
        statistics = _count_drafts(self, verified)
        by_client = stock(self, dataclasses.replace(step, scheduled_spec_decode_tokens={}), output)
        for answers in by_client.values():
            if answers.scheduler_stats:
                answers.scheduler_stats.spec_decoding_stats = statistics
        return by_client

    return update_from_output


def _appending_at_once(stock: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM checks for a stop after each token, which in a crowd takes longer than all else that the scheduler does."""

    @follows("vllm.v1.core.sched.scheduler:Scheduler._update_request_with_output")
    def _update_request_with_output(self: Any, request: Any, tokens: list[int], *args: Any, **kwargs: Any) -> Any:
        sampling, earlier = request.sampling_params, tokens[:-1]
        room = min(self.max_model_len - request.num_tokens, request.max_tokens - request.num_output_tokens)
        is_plain = 0 < len(earlier) < room and not (sampling.repetition_detection or request.num_output_placeholders)
        if not is_plain or not stop_tokens(sampling).isdisjoint(earlier):
            return stock(self, request, tokens, *args, **kwargs)
        request.append_output_token_ids(earlier)
        return tokens, stock(self, request, tokens[-1:], *args, **kwargs)[1]

    return _update_request_with_output


PATCH = Patch(
    {
        "vllm.v1.core.sched.scheduler:Scheduler.schedule": _reserving,
        "vllm.v1.core.sched.scheduler:Scheduler.update_from_output": _taking_bursts,
        "vllm.v1.core.sched.scheduler:Scheduler._update_request_with_output": _appending_at_once,
    }
)
