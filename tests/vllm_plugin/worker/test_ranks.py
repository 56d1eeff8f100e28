"""Several ranks: on one machine through shared memory, and as two nodes on the loopback address."""

import os
import re
import signal
import urllib.error
from pathlib import Path

import psutil
import pytest
import torch

from cpu_ops._cli.timing.server import serve
from tests.vllm_plugin import process
from tests.vllm_plugin.engine import assert_logprobs_match, crowd_of_prompts, generate, in_engine
from tests.vllm_plugin.test_models import build
from tests.vllm_plugin.worker.test_connectors import FLAGS, SHARING_CORES, complete, free_port, greedy_tokens, tokens_of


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


def shared_memory_of(rank):
    """The names by inode. A semaphore is mapped under another name than the one that it keeps."""
    maps = [line.split() for line in Path(f"/proc/{rank.pid}/maps").read_text().splitlines()]
    return {int(fields[4]): fields[5] for fields in maps if fields[5:] and fields[5].startswith("/dev/shm/")}


def test_when_a_rank_dies_the_server_says_so_ends_and_leaves_no_shared_memory(tmp_path):
    """These are the real command's processes, so the configuration also has to reach ranks that are spawned."""
    build("qwen3").save_pretrained(tmp_path)
    flags = [*FLAGS, "--tensor-parallel-size=2", "--enforce-eager"]
    with serve(str(tmp_path), flags, tmp_path / "log", env=SHARING_CORES) as server:
        root = psutil.Process(server.pid)
        processes = [root, *root.children(recursive=True)]
        ranks = [x for x in processes if "Worker" in " ".join(x.cmdline())]
        assert len(ranks) == 2
        assert all(any("cpu-ops-" in name for name in shared_memory_of(rank).values()) for rank in ranks)
        inodes = {inode for each in processes for inode in shared_memory_of(each)}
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
    second = ["serve", str(tmp_path), *flags, "--node-rank=1", "--headless", "--host=127.0.0.1"]
    with (
        process.running(second, tmp_path / "second.log", SHARING_CORES),
        process.serve(tmp_path, [*flags, "--node-rank=0"], tmp_path / "log", SHARING_CORES) as first,
    ):
        assert tokens_of(complete(first, prompt)) == greedy_tokens(model, prompt)
    assert ("ranks add up through gloo" in first.log.read_text()) == (kind == "tensor")


def test_two_replicas_both_answer_with_the_same_bits_and_are_replayed(tmp_path):
    model, prompt = build("qwen3"), torch.randint(3, 256, (40,)).tolist()
    model.save_pretrained(tmp_path)
    flags = [*FLAGS, "--data-parallel-size=2", "--api-server-count=1", "--return-tokens-as-token-ids"]
    one_node = {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}  # vLLM wants one for each replica.
    with process.serve(tmp_path, flags, tmp_path / "log", one_node) as server:
        answers = [complete(server, prompt, logprobs=0, headers={"X-data-parallel-rank": x}) for x in "01"]
        with server.open("/metrics") as metrics:
            generated = re.findall(r'generation_tokens_total{engine="(.)".* (\d+)', metrics.read().decode())
    assert generated == [("0", "8"), ("1", "8")]
    assert answers[0]["choices"] == answers[1]["choices"]
    assert tokens_of(answers[0]) == greedy_tokens(model, prompt)
    assert server.log.read_text().count("Decode steps are replayed") == 2
    assert "Speculation is off, because of data parallelism" in server.log.read_text()
