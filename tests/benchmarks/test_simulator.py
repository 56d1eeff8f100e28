"""The simulated machine obeys its own limits. Its memory is so slow that no price from this machine matters."""

import pytest
from transformers import LlamaConfig

from benchmarks.scoreboard.workloads import Sizes
from benchmarks.simulator.prediction import Hardware, predict

pytestmark = [pytest.mark.native, pytest.mark.slow]  # It builds the core once more.

CONFIG = LlamaConfig(hidden_size=1024, intermediate_size=4096, num_attention_heads=8, num_hidden_layers=3)
WEIGHT_BYTES = 2 * (Sizes.of(CONFIG).layers + Sizes.of(CONFIG).head)


@pytest.mark.parametrize("requests", [1, 32])
@pytest.mark.parametrize(("cores", "nodes"), [(1, 1), (16, 4)])
def test_each_node_reads_its_share_of_the_weights_once(cores, nodes, requests):
    step = predict(Hardware(cores, nodes, 1e9, 1e6, 0), CONFIG, requests, 1)
    assert 1 <= step["busiest_node_bytes"] * nodes / WEIGHT_BYTES <= 1.1
    assert step["remote_bytes"] <= 0.03 * WEIGHT_BYTES
    assert step["seconds"] == pytest.approx(step["busiest_node_bytes"] / 1e6, rel=0.1)
