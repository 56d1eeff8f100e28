"""Leaves some of a test's cases to `make test-all`, so that CI stays short."""

import pytest


def slow_among(cases, *slow):
    """Each case in `slow` should take only paths that the others take too, or that no default setting does."""
    assert set(slow) <= set(cases)
    return [pytest.param(case, marks=pytest.mark.slow) if case in slow else case for case in cases]
