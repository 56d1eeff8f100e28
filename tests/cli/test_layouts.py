import json

import pytest

from cpu_ops._cli import main
from cpu_ops._cli.layouts import layouts_of
from cpu_ops._runtime import machine


def test_nodes_become_ranks_or_replicas():
    assert [(x.name, " ".join(x.flags), x.env) for x in layouts_of(list(range(8)), nodes=4, parts=4)] == [
        ("One worker", "", {}),
        ("4 ranks", "--tensor-parallel-size 4", {}),
        ("2 replicas of 2 ranks", "--data-parallel-size 2 --tensor-parallel-size 2", {}),
        ("4 replicas", "--data-parallel-size 4", {}),
    ]
    assert [x.name for x in layouts_of([0, 1], nodes=1, parts=1)] == ["One worker"]


def test_parts_that_are_not_nodes_get_their_cores_by_number(monkeypatch):
    monkeypatch.setattr(machine, "numa_node", lambda cpu: 0)
    *_, replicas = layouts_of([0, 2, 1, 3], nodes=1, parts=2)
    assert replicas.env == {"VLLM_CPU_OMP_THREADS_BIND": "0,2|1,3", "CPU_VISIBLE_MEMORY_NODES": "0,0"}
    with pytest.raises(ValueError, match="4 cores cannot be cut into 3"):
        list(layouts_of([0, 1, 2, 3], nodes=1, parts=3))


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.skipif(len(machine.cores(machine.allowed_cpus())) % 2, reason="it halves the cores")
def test_it_names_the_fastest_and_says_why_a_layout_fails(capsys):
    """This model has 9 heads, which two ranks cannot share."""
    flags = "--flags=--enforce-eager --kv-cache-memory-bytes 268435456 --max-model-len 256"
    sizes = ["--requests=4", "--prompt=8", "--output=4", "--rounds=1", "--parts=2"]
    assert main(["layouts", "HuggingFaceTB/SmolLM2-135M-Instruct", flags, *sizes, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    one, ranks, replicas = report["layouts"]
    assert "divisible" in ranks["error"]
    assert report["best"] == max(one, replicas, key=lambda row: row["tokens_a_second"])["command"]
