import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import cpu_ops
from cpu_ops._cli import main


def command(*arguments, **env):
    program = Path(sys.executable).with_name("cpu-ops")
    return subprocess.run([program, *arguments], capture_output=True, text=True, env=os.environ | env)


def test_info_follows_the_settings():
    report = json.loads(command("info", "--json", CPU_OPS_ISA="portable", CPU_OPS_VLLM="off").stdout)
    assert (report["isa"], report["available_isas"]) == ("portable", cpu_ops.available_isas())
    assert report["vllm"] == {"active": False, "reason": "CPU_OPS_VLLM is off"}


@pytest.mark.parametrize(
    ("variable", "valid"),
    [("CPU_OPS_ISA", "portable"), ("CPU_OPS_PROVIDER", "auto, native"), ("CPU_OPS_VLLM", "auto, on, off")],
)
def test_an_unknown_setting_lists_the_valid_ones(variable, valid):
    result = command("info", **{variable: "best"})
    assert result.returncode == 2
    assert result.stderr.startswith(f"cpu-ops: {variable} is 'best', but ")
    assert valid in result.stderr


def test_info_prints_a_table(capsys):
    assert main(["info"]) == 0
    assert f"{cpu_ops.active_isa()} (of " in capsys.readouterr().out
