"""Runs a model's decode steps from recordings, one for each size of batch."""

from typing import Any

from torch import Tensor
from vllm.config import CompilationMode, VllmConfig
from vllm.forward_context import get_forward_context

from cpu_ops._replay import BufferPool, NotReplayable, Recording, record
from cpu_ops._vllm_plugin import logger
from cpu_ops._vllm_plugin.attention.metadata import StepMetadata


def why_not(config: VllmConfig) -> str | None:
    """What in a configuration rules replay out."""
    if config.compilation_config.mode == CompilationMode.NONE:
        return "the model is not compiled"
    if config.compilation_config.mode == CompilationMode.STOCK_TORCH_COMPILE:
        return "the model may be compiled again for any batch"
    if config.parallel_config.pipeline_parallel_size > 1 or config.parallel_config.data_parallel_size > 1:
        return "pipeline and data parallelism exchange tensors in Python"
    return None


def log_refusal(reason: str) -> None:
    logger.info("Decode steps are not replayed, because %s", reason)


class ReplayingModel:
    """Stands in for the model during a decode step.

    Attributes:
        latest: The recording that the latest call ran or made, or None if that was not possible. Its outputs are the
            hidden states, and then the logits if the LM head is part of it.
    """

    def __init__(self, model: Any, config: VllmConfig) -> None:
        self._model = model
        # With several ranks, the head gathers its logits through `torch.distributed`.
        self._includes_head = config.parallel_config.tensor_parallel_size == 1
        self._pool = BufferPool()
        self._by_tokens: dict[int, Recording] = {}
        self._is_verified = self._has_given_up = False
        self.latest: Recording | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def forget(self) -> None:
        """Drops the recordings, which hold the addresses of the weights and the KV cache, and keep those alive."""
        self._by_tokens.clear()
        self.latest = None

    def __call__(self, **arguments: Any) -> Tensor:
        self.latest = None
        context = get_forward_context()
        if self._has_given_up or context.skip_compiled:
            return self._model(**arguments)
        inputs = [x for x in arguments.values() if isinstance(x, Tensor)]
        for step in {id(x): x for x in context.attn_metadata.values() if isinstance(x, StepMetadata)}.values():
            inputs += vars(step).values()

        tokens = arguments["positions"].shape[-1]
        recording = self._by_tokens.get(tokens)
        if recording is None:
            try:
                recording = self._by_tokens[tokens] = self._record(arguments, inputs)
            except NotReplayable as error:
                self._give_up(str(error))
                return error.outputs[0]
        elif recording.reads(inputs):
            recording.replay()
        else:
            self._give_up("their inputs are in new tensors each time")
            return self._model(**arguments)
        self.latest = recording
        return recording.outputs[0]

    def _record(self, arguments: dict[str, Any], inputs: list[Tensor]) -> Recording:
        def step() -> tuple[Tensor, ...]:
            hidden_states = self._model(**arguments)
            if not self._includes_head:
                return (hidden_states,)
            return hidden_states, self._model.compute_logits(hidden_states)

        # Running a step twice is harmless, since it writes the same keys and values to the same slots.
        recording = record(step, inputs, self._pool, verify=not self._is_verified)
        if not self._is_verified:
            self._is_verified = True
            others = ", ".join(dict.fromkeys(str(call.op) for call in recording.torch_calls))
            rest = f", and {len(recording.torch_calls)} that go through torch ({others})" if others else ""
            logger.info("Decode steps are replayed, as %d prepared calls%s", recording.calls, rest)
        return recording

    def _give_up(self, reason: str) -> None:
        log_refusal(reason)
        self.forget()
        self._has_given_up = True
