"""Learns how often guesses are right, by the evidence that their drafter had.

A guess is scored against what the request went on to generate, whether or not it was sent for verification. So we learn
about n-grams at no cost, even while they are not worth drafting.
"""

from bisect import bisect_right
from itertools import accumulate
from operator import mul

import numpy as np

from cpu_ops._vllm_plugin.speculation.drafts import Draft

# The kinds of evidence, each as the least value that it covers and the rate that we expect before measuring.
_BY_MATCH_LENGTH = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.55, 5: 0.65, 7: 0.75, 10: 0.85, 16: 0.93}
_BY_CONFIDENCE = {0: 0.3, 0.1: 0.4, 0.3: 0.5, 0.5: 0.6, 0.7: 0.72, 0.9: 0.88, 0.98: 0.96, 0.999: 0.99}
_LENGTHS, _CONFIDENCES = list(_BY_MATCH_LENGTH), list(_BY_CONFIDENCE)
LONGEST_MATCH = _LENGTHS[-1]

# The last kind is any guess of a model. It is what we know of a guess before making it.
_PRIORS = [*_BY_MATCH_LENGTH.values(), *_BY_CONFIDENCE.values(), 0.87]
ANY_MODEL_GUESS = len(_PRIORS) - 1

# A request's rate starts from that of all requests, which counts as this many of its own guesses.
_SHARED_WEIGHT = 8
# A rate follows about the last 1 / x guesses.
_SHARED_FADE, _OWN_FADE = 0.01, 0.04


def evidence_of_match(length: int) -> int:
    return bisect_right(_LENGTHS, length) - 1


def evidence_of_confidence(probability: float) -> int:
    return len(_LENGTHS) + bisect_right(_CONFIDENCES, probability) - 1


class Acceptance:
    def __init__(self) -> None:
        self._shared = list(_PRIORS)
        self._hits: dict[int, list[float]] = {}  # By the request's row, and then by evidence.
        self._trials: dict[int, list[float]] = {}

    def add_request(self, row: int) -> None:
        self._hits[row], self._trials[row] = [0.0] * len(_PRIORS), [0.0] * len(_PRIORS)

    def rate(self, row: int, evidence: int) -> float:
        hits = self._hits[row][evidence] + _SHARED_WEIGHT * self._shared[evidence]
        return hits / (self._trials[row][evidence] + _SHARED_WEIGHT)

    def chances(self, draft: Draft) -> list[float]:
        """For each guess, the chance that it and all before it are right."""
        return list(accumulate((self.rate(draft.row, evidence) for evidence in draft.evidence), mul))

    def score(self, draft: Draft, generated: np.ndarray) -> None:
        """`generated` has the request's tokens from `draft.start` on. Guesses after a wrong one say nothing."""
        for guess, evidence, token in zip(draft.tokens, draft.evidence, generated.tolist(), strict=False):
            for kind in (evidence,) if evidence < len(_LENGTHS) else (evidence, ANY_MODEL_GUESS):
                self._shared[kind] += _SHARED_FADE * ((guess == token) - self._shared[kind])
                self._fade(draft.row, kind, _OWN_FADE)
                self._hits[draft.row][kind] += guess == token
                self._trials[draft.row][kind] += 1
            if guess != token:
                return

    def forgive_model(self, drafts: list[Draft]) -> None:
        """Called for a step in which the model did not draft. Its misses are slowly forgotten, so it is tried again."""
        self._shared[ANY_MODEL_GUESS] += _SHARED_FADE / 8 * (_PRIORS[-1] - self._shared[ANY_MODEL_GUESS])
        for draft in drafts:
            self._fade(draft.row, ANY_MODEL_GUESS, _OWN_FADE / 8)

    def _fade(self, row: int, evidence: int, share: float) -> None:
        self._hits[row][evidence] *= 1 - share
        self._trials[row][evidence] *= 1 - share
