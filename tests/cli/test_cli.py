import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cpu_ops
from cpu_ops._cli import main
from cpu_ops._cli.timing import cases
from cpu_ops._providers import zentorch_can_take


def command(*arguments, **env):
    program = Path(sys.executable).with_name("cpu-ops")
    return subprocess.run([program, *arguments], capture_output=True, text=True, env=os.environ | env)


def test_info_follows_the_settings():
    facts = json.loads(command("info", "--json", CPU_OPS_ISA="portable", CPU_OPS_VLLM="off").stdout)
    assert (facts["isa"], facts["available_isas"]) == ("portable", cpu_ops.available_isas())
    assert facts["vllm"] == {"active": False, "reason": "CPU_OPS_VLLM is off"}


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


@pytest.fixture
def small_bench(monkeypatch):
    monkeypatch.setattr(cases, "LAYERS", {"small": (512, 256)})
    monkeypatch.setattr(cases, "ATTENTION", [(16, 4, 2, 1, 200), (16, 1, 1, 50, 50)])
    monkeypatch.setattr(cases, "pool_bytes", lambda: 1 << 20)
    monkeypatch.setattr(cpu_ops._threads, "bind", lambda cpus: None)
    return ["bench", "--rounds", "1", "--rows", "1", "8"]


def test_bench_reports_and_draws_every_case(small_bench, capsys, tmp_path):
    assert main([*small_bench, "--json", "--plot", str(tmp_path / "bench.png")]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    linear = ["packed", "plain", "transposed", "compressed"] + ["zentorch"] * zentorch_can_take(torch.bfloat16)
    assert [list(result["shares"]) for result in results] == [linear] * 2 + [["paged", "dense"]] * 2
    for result in results:
        limit = max(result["flops"] / result["peak_gflops"], result["bytes"] / result["peak_gbps"]) / 1e9
        assert result["shares"] == pytest.approx({name: limit / taken for name, taken in result["seconds"].items()})
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_bench_prints_tables(small_bench, capsys):
    assert main([*small_bench, "--only", "linear"]) == 0
    text = capsys.readouterr().out
    assert all(words in text for words in ("small, M = 8", "over PyTorch", "Geometric mean", "Roofline of"))


def test_bench_shows_both_providers_and_every_quantised_format(small_bench, capsys):
    assert main([*small_bench, "--only", "linear", "--dtype", "float32"]) == 0
    assert ("zentorch" in capsys.readouterr().out) == ("avx2" in cpu_ops.available_isas())
    assert main([*small_bench, "--only", "quantized"]) == 0
    assert capsys.readouterr().out.count("over bfloat16") == 5


def test_bench_overwrites_no_picture(capsys, tmp_path):
    (path := tmp_path / "mine.png").write_text("mine")
    assert main(["bench", "--plot", str(path)]) == 2
    assert "which exists" in capsys.readouterr().err
    assert path.read_text() == "mine"
