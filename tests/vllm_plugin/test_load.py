"""A real `vllm serve` under a crowd, with a cache so small that requests are preempted."""

import random
import re
import signal

import psutil
import pytest

from benchmarks import load
from cpu_ops._cli.timing.server import serve
from tests.cases import slow_among
from tests.vllm_plugin.test_models import build

VOCABULARY = 256


@pytest.fixture(scope="module", params=slow_among(["llama", "granitemoe"], "granitemoe"))
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("load")
    build(request.param).save_pretrained(folder)
    flags = ["--skip-tokenizer-init", "--dtype", "bfloat16", "--block-size", "16", "--num-gpu-blocks-override", "150"]
    flags += ["--kv-cache-memory-bytes", str(1 << 26), "--max-num-batched-tokens", "200", "--no-enable-prefix-caching"]
    with serve(str(folder), flags, folder / "log") as running:
        yield running


@pytest.mark.parametrize("crowd", [load.even_crowd, load.mixed_crowd])
def test_no_request_fails_and_a_greedy_one_is_the_same_as_alone(server, crowd):
    before = load.preemptions(server)
    outcome = load.run(server, crowd(random.Random(0), VOCABULARY))
    assert outcome.failures == []
    assert outcome.compared >= 20
    assert outcome.differing == 0
    assert load.preemptions(server) > before


def test_sigterm_lets_the_engine_exit_by_itself(server):
    """This ends the server, so it must stay last."""
    process = psutil.Process(server.pid)
    process.send_signal(signal.SIGTERM)
    process.wait(120)
    text = server.log.read_text()
    assert "EngineCore: exiting busy loop" in text
    assert re.findall(r".*(?:force killing|leaked).*", text) == []
