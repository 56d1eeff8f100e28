import argparse
import types

import pytest

from benchmarks.serving import report, workloads
from tests.vllm_plugin.engine import HEADS, SHAPE

pytestmark = pytest.mark.native


def engine(speed, costs):
    return types.SimpleNamespace(
        prefill=lambda: {workloads.PREFILL: speed},
        decode=lambda: {workloads.DECODE_ONE: speed},
        batch=lambda: {workloads.DECODE_MANY: speed, workloads.SERVE: speed},
        costs=lambda: costs,
    )


def test_every_round_reaches_the_table_and_the_picture(monkeypatch, tmp_path):
    from transformers import LlamaForCausalLM

    from benchmarks.serving import __main__ as serving

    LlamaForCausalLM(LlamaForCausalLM.config_class(**SHAPE, **HEADS)).save_pretrained(tmp_path)
    engines = {report.OURS: engine(6, {"Peak": 9}), "peer": engine(4, {})}
    monkeypatch.setattr(serving, "start_engines", lambda *_: engines)
    results = serving.measure(str(tmp_path), argparse.Namespace(rounds=2, seconds=60, gguf=None))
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


def test_a_workload_with_no_limit_has_no_share(tmp_path):
    ours = {workload: [6] for workload in workloads.WORKLOADS}
    results = {report.OURS: ours, report.LIMIT: {workload: [] for workload in ours} | {workloads.DECODE_ONE: [8]}}
    assert report.table("model", results).splitlines()[-1] == "| Share of the limit |  | 75% |  |  |"
    report.draw({"model": results}, "a CPU", tmp_path / "speed.png")


def test_the_limit_of_a_step_is_the_slower_of_arithmetic_and_reading():
    sizes = workloads.Sizes(layers=900, head=100, attention=1, cache_bytes=5, bytes_per_weight=1.5)
    assert sizes.step_seconds(4, 1, 10, peak=1, bandwidth=1) == 2 * 4 * (1000 + 10)
    assert sizes.step_seconds(4, 1, 10, peak=100, bandwidth=1) == 1500 + 4 * 10 * 5
