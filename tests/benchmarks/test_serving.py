import argparse
import types

import pytest

from benchmarks.serving import report, workloads

pytestmark = pytest.mark.native


def engine(speed, costs):
    return types.SimpleNamespace(
        prefill=lambda: {workloads.PREFILL: speed},
        decode=lambda: {workloads.DECODE_ONE: speed},
        batch=lambda: {workloads.DECODE_MANY: speed, workloads.SERVE: speed},
        costs=lambda: costs,
    )


def test_every_round_reaches_the_table_and_the_picture(monkeypatch, tmp_path):
    from transformers import LlamaConfig

    from benchmarks.serving import __main__ as serving

    LlamaConfig().save_pretrained(tmp_path)
    engines = [("peer", engine(4, {})), (report.OURS, engine(6, {"Start": 9}))]
    monkeypatch.setattr(serving, "engines", lambda *_: engines)
    results = serving.measure(str(tmp_path), argparse.Namespace(rounds=2, seconds=60))
    assert list(results) == [report.OURS, "peer", report.LIMIT]
    assert {name: len(values) for name, values in results[report.LIMIT].items()} == dict.fromkeys(
        workloads.WORKLOADS, 2
    )

    del results["peer"][workloads.DECODE_ONE]
    lines = report.table("model", results).splitlines()
    assert lines[2] == "| cpu-ops |" + " 6 (6 to 6) |" * 4 + " 9 |"
    assert lines[5] == "| Over the best peer | 1.50 |  | 1.50 | 1.50 |  |"
    report.draw({"model": results}, "a CPU", tmp_path / "speed.png")
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
