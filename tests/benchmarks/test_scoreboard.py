import argparse
import types

import pytest

from benchmarks.scoreboard import publish, report, workloads
from tests.vllm_plugin.engine import HEADS, SHAPE

pytestmark = pytest.mark.native


def engine(speed):
    return types.SimpleNamespace(
        prefill=lambda: {workloads.PREFILL: speed},
        batch=lambda: {workloads.DECODE_MANY: speed, workloads.SERVE: speed},
        long=lambda: {workloads.LONG_DECODE: speed},
    )


def test_every_round_reaches_the_file_and_the_table(monkeypatch, tmp_path):
    from transformers import LlamaForCausalLM

    from benchmarks.scoreboard import __main__ as scoreboard

    LlamaForCausalLM(LlamaForCausalLM.config_class(**SHAPE, **HEADS)).save_pretrained(tmp_path)
    engines = {"cpu-ops, one": engine(6), "cpu-ops, two": engine(8), "slow": engine(1), "fast": engine(4)}
    monkeypatch.setattr(scoreboard.contestants, "start", lambda *_: engines)
    arguments = argparse.Namespace(rounds=2, seconds=60, workloads=["prefill", "batch", "long"])
    report.save(tmp_path / "cpu.json", "a CPU", "model", scoreboard.measure(str(tmp_path), 16, arguments))
    board = report.load(tmp_path / "cpu.json")["boards"]["model"]
    assert list(board) == [*engines, report.LIMIT]
    limits = {name: len(values) for name, values in board[report.LIMIT].items()}
    assert limits == dict.fromkeys((workloads.PREFILL, workloads.DECODE_MANY, workloads.SERVE), 2)

    del board["slow"][workloads.SERVE]
    lines = report.table("model", board).splitlines()
    assert lines[2] == "| cpu-ops, one |" + " 6 (6 to 6) |" * 4
    assert lines[-2:] == [
        "| **one over the best peer** | 1.50 | 1.50 |  | 1.50 |",
        "| **two over the best peer** | 2.00 | 2.00 |  | 2.00 |",
    ]


def test_a_gguf_file_is_compared_with_itself_and_our_own_format_with_all():
    speeds = {"cpu-ops, cpu_int4": 8, "cpu-ops, Q4_K_M": 6, "peer, Q4_K_M": 2, "peer, Q4_0": 4}
    board = {name: {"decode": [speed]} for name, speed in speeds.items()}
    assert [report.over_best_peer(board, name, "decode") for name in report.ours_in(board)] == [2, 3]


def test_a_file_keeps_its_other_boards_and_refuses_another_machine(tmp_path):
    path = tmp_path / "cpu.json"
    for title, speed in (("a", 1), ("b", 2), ("a", 3)):
        report.save(path, "a CPU", title, {"cpu-ops": {"decode": [speed]}})
    with pytest.raises(ValueError, match="is from a CPU, but this is another"):
        report.save(path, "another", "a", {})
    assert report.load(path)["boards"] == {"a": {"cpu-ops": {"decode": [3]}}, "b": {"cpu-ops": {"decode": [2]}}}


def test_the_docs_show_the_saved_results(tmp_path):
    for page, text in publish.pages().items():
        assert "<!-- scoreboard -->\n\n" in text
        assert page.read_text() == text, "run python -m benchmarks.scoreboard.publish"
    publish.draw(tmp_path / "speed.png")
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_the_limit_of_a_step_is_the_slower_of_arithmetic_and_reading():
    sizes = workloads.Sizes(layers=900, head=100, attention=1, cache_bytes=5, bytes_per_weight=1.5)
    assert sizes.step_seconds(4, 1, 10, peak=1, bandwidth=1) == 2 * 4 * (1000 + 10)
    assert sizes.step_seconds(4, 1, 10, peak=100, bandwidth=1) == 1500 + 4 * 10 * 5
