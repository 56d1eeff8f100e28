"""What the drafters and the speculators pass to each other."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from vllm.v1.worker.cpu.input_batch import InputBatch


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
