"""`vllm serve` imports with the garbage collector off, and must not serve like that."""

import subprocess
import sys
from unittest import mock

import pytest

from cpu_ops._vllm_plugin.platform import garbage

COMMAND = """
import argparse, gc
from vllm import AsyncEngineArgs

print(gc.isenabled())
AsyncEngineArgs.add_cli_args(argparse.ArgumentParser("vllm serve"))
print(gc.isenabled())
"""


def test_the_command_collects_garbage_again_after_its_imports(tmp_path):
    (script := tmp_path / "vllm").write_text(COMMAND)
    printed = subprocess.run([sys.executable, script, "serve"], capture_output=True, text=True, check=True).stdout
    assert printed.split()[-2:] == ["False", "True"]


@pytest.mark.parametrize("arguments", [["app.py", "serve"], ["-c", "from multiprocessing.spawn import *"], []])
def test_no_other_program_is_changed(arguments, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", *arguments])
    monkeypatch.setattr(sys, "argv", ["vllm", "serve"])
    monkeypatch.setattr(garbage, "gc", collector := mock.Mock())
    garbage.pause.__wrapped__()
    garbage.resume()
    assert collector.mock_calls == []
