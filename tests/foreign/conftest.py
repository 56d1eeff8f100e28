import functools

import pytest
import torch

from tests.foreign.environment import CPUS, install
from tests.foreign.models import WRITERS

_install_once = functools.cache(install)


@pytest.fixture(
    scope="session", params=[pytest.param(x, id=x.name, marks=getattr(pytest.mark, x.architecture)) for x in CPUS]
)
def cpu(request):
    """An emulated CPU, on which vLLM and the wheel are installed."""
    _install_once(request.param.architecture)
    return request.param


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    torch.manual_seed(0)
    return {name: write(tmp_path_factory.mktemp(name)) for name, write in WRITERS.items()}
