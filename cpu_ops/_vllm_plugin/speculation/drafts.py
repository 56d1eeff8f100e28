"""What the drafters and the speculators pass to each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.sampler import CPUSamplingStates, SamplerOutput
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner


class Target(NamedTuple):
    """What drafters get from the runner of the model that they draft for.

    Attributes:
        model: What the runner calls in a step.
        replaying: Wraps a draft model so that its passes are replayed. It is None if steps are not.
        draw: Takes requests' rows and positions, and returns what samples for them as the runner will.
        is_one_graph: Tells whether a draft model is compiled whole, and so may skip the rows that nobody reads.
    """

    runner: StandaloneCPUModelRunner
    model: Any
    replaying: Callable[[Any], Any] | None
    draw: Callable[[CPUSamplingStates, np.ndarray, Tensor], Callable[[Tensor], SamplerOutput]]
    is_one_graph: Callable[[Any], bool]


@dataclass(slots=True, eq=False)
class Draft:
    """The tokens that one request is guessed to generate next.

    Attributes:
        row: The request's row in the runner's tables.
        start: The position of the first guess, which is the number of tokens that the request has.
        room: The most guesses that it can use.
        evidence: For each guess, the kind of evidence that its drafter had. acceptance.py numbers the kinds.
    """

    row: int
    start: int
    room: int
    tokens: list[int] = field(default_factory=list)
    evidence: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def is_full(self) -> bool:
        return len(self.tokens) >= self.room


class FinishedStep(NamedTuple):
    """A step whose tokens have been sampled.

    Attributes:
        hidden_states: The model's output for each token of the batch.
        seconds: The time since the last drafts were made, or None if it says nothing of other decode steps.
    """

    batch: InputBatch
    hidden_states: Tensor
    seconds: float | None
