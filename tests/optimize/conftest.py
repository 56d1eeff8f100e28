import pytest


@pytest.fixture(autouse=True)
def _no_fall_back(recwarn):
    """A test that expects the warning takes it with `pytest.warns`."""
    yield
    assert not [str(x.message) for x in recwarn if "uncompiled" in str(x.message) or "gradient" in str(x.message)]
