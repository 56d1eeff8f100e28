import json

import pytest
import torch

import cpu_ops
from cpu_ops._cli import main
from cpu_ops._cli.timing import cases
from cpu_ops._providers import zentorch_can_take
from cpu_ops._runtime import threads


@pytest.fixture
def small_bench(monkeypatch):
    monkeypatch.setattr(cases, "LAYERS", {"small": (512, 256)})
    monkeypatch.setattr(cases, "ATTENTION", [(16, 4, 2, 1, 200), (16, 1, 1, 50, 50)])
    monkeypatch.setattr(cases, "pool_bytes", lambda: 1 << 20)
    monkeypatch.setattr(threads, "bind", lambda cpus: None)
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
    assert capsys.readouterr().out.count("over bfloat16") == 12


def test_bench_overwrites_no_picture(capsys, tmp_path):
    (path := tmp_path / "mine.png").write_text("mine")
    assert main(["bench", "--plot", str(path)]) == 2
    assert "which exists" in capsys.readouterr().err
    assert path.read_text() == "mine"


def test_bench_times_experts(small_bench, capsys, monkeypatch):
    monkeypatch.setattr(cases, "MOE_LAYERS", {"small": cases.MoeShape(16, 4, 256, 256, "Q4_K")})
    assert main([*small_bench, "--only", "experts", "--json"]) == 0
    one, eight, quantized, _ = json.loads(capsys.readouterr().out)["results"]
    assert (one["rows"], eight["rows"], eight["flops"]) == (1, 8, 8 * one["flops"])
    assert quantized["bytes"] == pytest.approx(4 * 3 * 256 * 256 * 4.5 / 8, rel=0.1)  # Four experts, of 4.5 bits.
