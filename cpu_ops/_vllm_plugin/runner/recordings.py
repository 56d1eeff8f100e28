"""Runs a model's decode steps from recordings, one for each number of tokens and of requests."""

from collections import Counter
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context

from cpu_ops._ops.recurrent import RecurrentBatch
from cpu_ops._replay import BufferPool, NotReplayable, Recording, record
from cpu_ops._vllm_plugin import Wrapper, allocator, logger
from cpu_ops._vllm_plugin.layers.attention.metadata import StepMetadata
from cpu_ops._vllm_plugin.layers.recurrent import state

# Drafts give the batches of several requests many sizes, most of which come seldom. Recording a step costs about as
# much as this many replays save, so such a size is recorded only once it has come that often.
_STEPS_BEFORE_RECORDING = 8
_MOST_RECORDINGS = 512


def log_no_replay(reason: str, kind: str = "Decode") -> None:
    logger.info("%s steps are not replayed, because %s", kind, reason)


class ReplayingModel(Wrapper):
    """Stands in for the model during a decode step.

    Attributes:
        latest: The recording that the latest call ran or made, or None if that was not possible. Its outputs are the
            hidden states, and then the logits if the LM head is part of it.
        has_just_recorded: Whether the latest call made a recording, and so took longer than others.
    """

    def __init__(self, model: Any, config: VllmConfig, kind: str = "Decode") -> None:
        """`kind` names its steps in the log."""
        super().__init__(model)
        self._kind = kind
        # With several ranks, the head gathers its logits through `torch.distributed`.
        self._includes_head = config.parallel_config.tensor_parallel_size == 1
        self._pool = BufferPool()
        self._by_size: dict[tuple[int, int], Recording] = {}
        self._steps_by_size: Counter[tuple[int, int]] = Counter()
        self._is_verified = self._has_announced = self._has_given_up = self.has_just_recorded = False
        self.latest: Recording | None = None

    @property
    def latest_logits(self) -> Tensor | None:
        return self.latest.outputs[1] if self.latest and self._includes_head else None

    def forget(self) -> None:
        """Drops the recordings, which hold the addresses of the weights and the KV cache, and keep those alive."""
        self._by_size.clear()
        self.latest = None

    def __call__(self, **arguments: Any) -> Tensor:
        self.latest, self.has_just_recorded = None, False
        context = get_forward_context()
        if self._has_given_up or context.skip_compiled:
            return self.wrapped(**arguments)
        inputs = [x for x in arguments.values() if isinstance(x, Tensor)]
        metadata: Any = context.attn_metadata
        steps = {id(x): x for x in metadata.values() if isinstance(x, StepMetadata | RecurrentBatch)}
        for step in steps.values():
            inputs += (x for x in vars(step).values() if isinstance(x, Tensor))

        size = arguments["positions"].shape[-1], len(inputs[-1])  # The last one has an element for each request.
        recording = self._by_size.get(size)
        if recording is None:
            if not self._is_worth_recording(*size):
                return self.wrapped(**arguments)
            self.has_just_recorded = True
            try:
                recording = self._by_size[size] = self._record(arguments, inputs)
            except NotReplayable as error:
                self._give_up(str(error))
                return error.outputs[0]
        elif recording.reads(inputs):
            recording.replay()
        else:
            self._give_up("their inputs are in new tensors each time")
            return self.wrapped(**arguments)
        self.latest = recording
        return recording.outputs[0]

    def _is_worth_recording(self, tokens: int, requests: int) -> bool:
        if requests in (1, tokens):
            return True
        self._steps_by_size[tokens, requests] += 1
        return (
            self._steps_by_size[tokens, requests] >= _STEPS_BEFORE_RECORDING and len(self._by_size) < _MOST_RECORDINGS
        )

    def _record(self, arguments: dict[str, Any], inputs: list[Tensor]) -> Recording:
        def step() -> tuple[Tensor, ...]:
            hidden_states = self.wrapped(**arguments)
            if not self._includes_head:
                return (hidden_states,)
            return hidden_states, self.wrapped.compute_logits(hidden_states)

        # A second run of a step writes the same keys and values to the same slots, so only recurrent states need care.
        rewind = None if self._is_verified else state.snapshot(get_forward_context().no_compile_layers.values())
        recording = record(step, inputs, self._pool, rewind=rewind)
        allocator.release_free_memory()  # What stays of a recording would pin the freed memory around it.
        # A warm-up's tokens may give NaN, and any replay would agree with that.
        self._is_verified = self._is_verified or not recording.outputs[0].isnan().any()
        if not self._has_announced:
            self._has_announced = True
            others = ", ".join(dict.fromkeys(str(call.op) for call in recording.torch_calls))
            rest = f", and {len(recording.torch_calls)} that go through torch ({others})" if others else ""
            logger.info("%s steps are replayed, as %d prepared calls%s", self._kind, recording.calls, rest)
        return recording

    def _give_up(self, reason: str) -> None:
        log_no_replay(reason, self._kind)
        self.forget()
        self._has_given_up = True
