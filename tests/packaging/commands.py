"""Running the commands that build and install the package."""

import os
import subprocess
from pathlib import Path

import cpu_ops

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None, status=0, **variables):
    """Runs a command with these extra environment variables, and checks its exit status."""
    # A build leaves out the ISAs that this CPU cannot run, which would only take time.
    variables["CMAKE_ARGS"] = "-DCPU_OPS_ISAS=" + ";".join(cpu_ops.available_isas())
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | variables)
    assert result.returncode == status, result.stdout + result.stderr
    return result
