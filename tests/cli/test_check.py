import json

import cpu_ops
from cpu_ops._cli import main


def test_check_covers_every_isa(capsys):
    assert main(["check", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"]
    assert {check["isa"] for check in report["checks"]} == set(cpu_ops.available_isas())


def test_check_notices_a_wrong_kernel(capsys, monkeypatch):
    right = cpu_ops.attention
    monkeypatch.setattr(cpu_ops, "attention", lambda *args, **kwargs: right(*args, **kwargs) * 1.02)
    assert main(["check"]) == 1
    assert capsys.readouterr().out.count("FAILED") == 3 * len(cpu_ops.available_isas())
