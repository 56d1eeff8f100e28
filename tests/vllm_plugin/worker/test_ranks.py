"""Several ranks: on one machine through shared memory, and as two nodes on the loopback address."""

import os
import signal
import subprocess
import urllib.error
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.server import LOOPBACK_ONLY, OUR_VLLM, serve
from tests.vllm_plugin.engine import assert_logprobs_match, crowd_of_prompts, generate, in_engine
from tests.vllm_plugin.test_connectors import FLAGS, SHARING_CORES, complete, free_port, greedy_tokens, tokens_of
from tests.vllm_plugin.test_models import build

pytestmark = pytest.mark.slow


def together_and_alone(llm, prompts):
    return generate(llm, prompts) | {"alone": [generate(llm, [prompt])["steps"][0] for prompt in prompts]}


def test_four_ranks_give_the_same_bits_in_any_crowd(tmp_path):
    model, env = build("qwen3"), SHARING_CORES | {"VLLM_BATCH_INVARIANT": "1"}
    model.save_pretrained(tmp_path)
    options = {"dtype": "float32", "tensor_parallel_size": 4, "enforce_eager": True, "enable_prefix_caching": False}
    result = in_engine(together_and_alone, tmp_path, crowd_of_prompts(), env=env, **options)
    assert_logprobs_match(model, result, 2e-4)
    assert result.steps == result.alone
    assert "4 tensor parallel ranks add up through shared memory" in result.log


def shared_memory_of(process):
    """The names by inode. A semaphore is mapped under another name than the one that it keeps."""
    maps = [line.split() for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines()]
    return {int(fields[4]): fields[5] for fields in maps if fields[5:] and fields[5].startswith("/dev/shm/")}


def test_when_a_rank_dies_the_server_says_so_ends_and_leaves_no_shared_memory(tmp_path):
    build("qwen3").save_pretrained(tmp_path)
    flags = [*FLAGS, "--tensor-parallel-size=2", "--enforce-eager"]
    with serve(str(tmp_path), flags, tmp_path / "log", env=SHARING_CORES) as server:
        root = psutil.Process(server.pid)
        processes = [root, *root.children(recursive=True)]
        ranks = [x for x in processes if "Worker" in " ".join(x.cmdline())]
        assert len(ranks) == 2
        assert all(any("cpu-ops-" in name for name in shared_memory_of(rank).values()) for rank in ranks)
        inodes = {inode for process in processes for inode in shared_memory_of(process)}
        with server.open("/v1/completions", prompt=[5], max_tokens=250, ignore_eos=True, stream=True) as stream:
            stream.readline()
            ranks[1].send_signal(signal.SIGKILL)
        _, alive = psutil.wait_procs(processes, timeout=120)
        assert [x for x in alive if x.status() != psutil.STATUS_ZOMBIE] == []
        with pytest.raises(urllib.error.URLError):
            complete(server, [5])
    assert "died unexpectedly" in server.log.read_text()
    assert [entry.name for entry in os.scandir("/dev/shm") if entry.inode() in inodes] == []


@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_two_nodes(kind, tmp_path):
    model, prompt = build("qwen3"), torch.randint(3, 256, (40,)).tolist()
    model.save_pretrained(tmp_path)
    flags = [
        *FLAGS,
        f"--{kind}-parallel-size=2",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = f"exec {OUR_VLLM} serve {tmp_path} {' '.join(flags)} --node-rank=1 --headless --host=127.0.0.1"
    with (tmp_path / "second.log").open("w") as log:
        env = os.environ | LOOPBACK_ONLY | SHARING_CORES
        second = subprocess.Popen(["bash", "-c", command], stdout=log, stderr=log, env=env, start_new_session=True)
    try:
        with serve(
            str(tmp_path), [*flags, "--node-rank=0"], tmp_path / "log", env=SHARING_CORES, max_start_seconds=400
        ) as first:
            assert tokens_of(complete(first, prompt)) == greedy_tokens(model, prompt)
    finally:
        os.killpg(second.pid, signal.SIGKILL)
        second.wait()
    assert ("ranks add up through gloo" in first.log.read_text()) == (kind == "tensor")
