"""`cpu-ops check`, from the cross-built wheel."""

import json

from tests.isas.targets import output


def test_cpu_ops_check_passes(cpu):
    checks = json.loads(output(*cpu.program("cpu-ops"), "check", "--json", env=cpu.variables()))["checks"]
    isas = list(dict.fromkeys(check["isa"] for check in checks))
    print(f"{len(checks)} checks of {', '.join(isas)}")
    assert [check for check in checks if not check["passed"]] == []
    assert (isas[0], isas[-1]) == (cpu.isa, "portable")
