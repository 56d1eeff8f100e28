"""What the runner tells the scheduler beyond vLLM's own fields."""

from dataclasses import dataclass, field

from vllm.outputs import RequestError
from vllm.v1.outputs import ModelRunnerOutput


@dataclass
class Output(ModelRunnerOutput):
    """The output of a burst, or of a step in which a request has failed.

    Attributes:
        errors: By request, for patches/failed_requests.py.
        verified: For patches/bursts.py, and None unless this is a burst's. Each time that a request had drafts in a
            step adds its id, their number, and the number accepted.
    """

    errors: dict[str, RequestError] = field(default_factory=dict)
    verified: list[tuple[str, int, int]] | None = None
