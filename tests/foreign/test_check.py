"""`cpu-ops check`, from the cross-built wheel."""

import json

import pytest

from tests.foreign.environment import newest_cpu
from tests.isas.targets import TARGETS, output


def test_cpu_ops_check_passes(cpu):
    if cpu != newest_cpu(cpu.architecture):
        pytest.skip("the check runs on the newer CPU, which has this one's ISAs too")
    checks = json.loads(output(*cpu.program("cpu-ops"), "check", "--json", env=cpu.variables()))["checks"]
    isas = list(dict.fromkeys(check["isa"] for check in checks))
    print(f"{len(checks)} checks of {', '.join(isas)}")
    assert [check for check in checks if not check["passed"]] == []
    assert sorted(isas) == sorted(TARGETS[cpu.architecture].isas)
