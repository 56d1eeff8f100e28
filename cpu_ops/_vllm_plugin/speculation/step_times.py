"""Learns how the time of a decode step depends on its rows, from the steps that really run.

While memory is the bound, one more row is almost free. Once arithmetic is, it costs as much as any other. Where that
changes depends on the CPU, the weights' format and the context, so it is measured:

    seconds = unit * (weights . features)

The features are the rows in each of several ranges, the context that they attend to, and whether any is a draft.
`unit` follows the machine's speed from moment to moment. The weights are tracked by a Kalman filter, which moves those
most that are least certain. Both their values and their uncertainty drift back to the priors, so an unlucky measurement
cannot rule out drafting for ever.
"""

import numpy as np

_RANGE_STARTS = np.array([1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256])
_RANGE_SIZES = np.diff(_RANGE_STARTS, append=1 << 30)
_CONTEXT_UNIT = 10_000  # Tokens.

_NOISE = 0.05  # Of a measurement, as a share of it.
_LARGEST_ERROR = 0.3  # One that is further off was probably disturbed.
_UNIT_GAIN = 0.15
_DRIFT = 0.002


class StepTimes:
    def __init__(self, row_cost: float) -> None:
        """`row_cost` is the prior for one more row once arithmetic is the bound, as a share of a step of one row."""
        self.unit = 1.0
        self.is_measured = False
        per_row = np.where(_RANGE_STARTS < 6, row_cost / 2, row_cost)
        self._prior = np.array([1, 0.02, 0.3, 0.05, *per_row])
        # A row may cost several times the prior. The ranges' costs are related: if one is higher, so are the others.
        spread = np.array([*self._prior[:4] / 2, *2 * per_row])
        related = np.array([0, 0, 0, 0, *2 * per_row])
        self._prior_covariance = np.diag(spread**2) + np.outer(related, related)
        self._weights, self._covariance = self._prior.copy(), self._prior_covariance.copy()

    @staticmethod
    def _features(requests: int, context: int, drafts: np.ndarray) -> np.ndarray:
        features = np.empty((len(drafts), 4 + len(_RANGE_STARTS)))
        features[:, 0] = 1
        features[:, 1] = drafts > 0  # Drafts take a step off the runner's short way.
        features[:, 2] = context / _CONTEXT_UNIT
        features[:, 3] = drafts * (context / requests / _CONTEXT_UNIT)
        features[:, 4:] = np.minimum(np.maximum((requests + drafts)[:, None] - _RANGE_STARTS, 0), _RANGE_SIZES)
        return features

    def predict(self, requests: int, context: int, most_drafts: int) -> list[float]:
        """The seconds of a step with 0, 1, ... `most_drafts` drafts. `context` is the sum over its requests."""
        return (self._features(requests, context, np.arange(most_drafts + 1)) @ self._weights * self.unit).tolist()

    def add(self, requests: int, context: int, drafts: int, seconds: float) -> None:
        features = self._features(requests, context, np.array([drafts]))[0]
        expected = features @ self._weights
        if not self.is_measured:
            self.unit, self.is_measured = seconds / expected, True
            return
        error = min(max(seconds / (self.unit * expected) - 1, -_LARGEST_ERROR), _LARGEST_ERROR)
        self.unit *= 1 + _UNIT_GAIN * error

        spread = self._covariance @ features
        gain = spread / (features @ spread + (_NOISE * expected) ** 2)
        self._weights += gain * ((1 - _UNIT_GAIN) * error * expected) + _DRIFT * (self._prior - self._weights)
        self._covariance += _DRIFT * (self._prior_covariance - self._covariance) - np.outer(gain, spread)
        np.maximum(self._weights, self._prior / 10, out=self._weights)  # Nothing is free.
