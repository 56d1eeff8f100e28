import sys
from pathlib import Path

import pytest

from tests.packaging.commands import ROOT, run


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """A wheel built from the source distribution, against the torch that the tests run on."""
    folder = tmp_path_factory.mktemp("dist")
    uv = Path(sys.executable).with_name("uv")
    run(uv, "build", "--no-build-isolation", "--python", sys.executable, "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))
