"""Our lines in vLLM's log. test_serve.py reads the whole log of a real server."""

import logging
import sys
import threading

import pytest

from cpu_ops._vllm_plugin import logger
from cpu_ops._vllm_plugin.platform import log
from cpu_ops._vllm_plugin.platform.activation import Host
from tests.vllm_plugin.process import in_process


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages, self.third = [], threading.Event()

    def emit(self, record):
        self.messages.append(record.getMessage())
        if len(self.messages) == 3:
            self.third.set()


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, logger.name)
    logger.addHandler(handler := Lines())
    yield handler
    logger.removeHandler(handler)


@pytest.mark.parametrize(
    ("host", "hints"),
    [
        (Host("0.36.0", amx=True), 1),
        (Host("0.36.0+empty", amx=True), 1),
        (Host("0.36.0+cpu", amx=True), 0),
        (Host("0.36.0"), 0),
    ],
)
def test_a_cpu_with_amx_is_told_once_of_the_faster_build(host, hints, lines):
    log.announce.cache_clear()
    log.announce(host)
    log.announce(host)
    assert len(lines.messages) == 1 + hints
    assert sum("has AMX" in message for message in lines.messages) == hints


def look_for_optional_modules(folder):
    from vllm.utils.import_utils import _has_module

    sys.path.append(str(folder))
    return {"found": [_has_module(name) for name in ("absent_package.part", "broken_package")]}


def test_a_broken_optional_module_gets_a_warning_and_an_absent_one_does_not(tmp_path):
    (tmp_path / "broken_package.py").write_text("import its_absent_dependency")
    result = in_process(look_for_optional_modules, tmp_path)
    assert result.found == [False, False]
    assert "module broken_package is installed but failed" in result.log
    assert "absent_package" not in result.log


def test_a_long_compile_keeps_reporting(lines):
    from cpu_ops._vllm_plugin.runner import compilation

    with compilation.progress(interval=0.001):
        assert lines.third.wait(60)
    assert [message.split()[0] for message in lines.messages[:3]] == ["Compiling", "Still", "Still"]
    assert "cpu-ops compile progress" not in [thread.name for thread in threading.enumerate()]
