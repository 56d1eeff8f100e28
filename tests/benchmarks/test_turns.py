import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.turns import compare

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.native


def test_a_python_contestant_and_a_shell_peer_are_compared(capsys):
    script = "from benchmarks.turns import answer_turns; v = [9, 1, 2]; answer_turns(lambda: {'decode': v.pop()})"
    ours = f"cd {shlex.quote(str(ROOT))}; {shlex.join([sys.executable, '-c', script])}"
    peer = """echo 'FIGURES {}'; while read; do echo noise; echo 'FIGURES {"decode": 5}'; done"""
    compare({"ours": ours, "peer": peer}, rounds=3)
    assert capsys.readouterr().out == "ours: decode 2 (1 to 9)\npeer: decode 5 (5 to 5)\n"


def test_a_contestant_that_dies_is_named():
    with pytest.raises(RuntimeError, match="peer ended without an answer"):
        compare({"peer": "false"}, rounds=1)


def test_scripts_that_run_in_other_environments_do_not_import_cpu_ops():
    script = "import sys, benchmarks.turns, benchmarks.quantize; print('cpu_ops' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"
