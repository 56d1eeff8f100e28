"""KV connectors, with prefill on one local server and decode on another."""

import contextlib
import json
import re
import socket
import urllib.error

import pytest
import torch

import cpu_ops
from cpu_ops._cli.timing import server
from tests.vllm_plugin.engine import assert_logprobs_match, generate, in_engine, run_engine
from tests.vllm_plugin.platform.test_platform_class import build_config
from tests.vllm_plugin.process import in_process, serve
from tests.vllm_plugin.test_models import build, configure

FLAGS = ["--skip-tokenizer-init", "--dtype=float32", "--block-size=16", "--kv-cache-memory-bytes=67108864"]
FLAGS += ["--enable-prompt-tokens-details", "--max-model-len=256"]
SHARING_CORES = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}


def through_folder(folder):
    extra = {"shared_storage_path": str(folder)}
    return {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


def complete(engine, prompt, tokens=8, headers=None, **more):
    options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return engine.post("/v1/completions", headers, prompt=prompt, max_tokens=tokens, **options, **more)


def tokens_of(answer):
    return answer["choices"][0]["token_ids"]


def greedy_tokens(model, prompt):
    return model.generate(torch.tensor([prompt]), do_sample=False, min_new_tokens=8, max_new_tokens=8)[0, -8:].tolist()


def test_one_compiled_server_prefills_and_another_decodes(tmp_path):
    model, prompt = build("qwen3"), torch.randint(3, 256, (100,)).tolist()
    model.save_pretrained(tmp_path)
    flags = [*FLAGS, "--kv-transfer-config", json.dumps(through_folder(tmp_path / "blocks"))]
    with (
        serve(str(tmp_path), flags, tmp_path / "prefill.log", env=SHARING_CORES) as prefill,
        serve(str(tmp_path), flags, tmp_path / "decode.log", env=SHARING_CORES) as decode,
    ):
        complete(prefill, prompt, 1)
        answer = complete(decode, prompt)
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
    assert tokens_of(answer) == greedy_tokens(model, prompt)


def generate_and_count_cached(llm, prompts):
    import vllm

    (first,) = llm.generate({"prompt_token_ids": prompts[0]}, vllm.SamplingParams(max_tokens=1, detokenize=False))
    return generate(llm, prompts) | {"cached": first.num_cached_tokens}


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_blocks_from_another_engine_give_the_same_bits_and_another_layout_is_refused(family, tmp_path):
    model, prompts = build(family), [torch.randint(3, 256, (60,)).tolist()]
    model.save_pretrained(tmp_path)
    options = {"dtype": "float32", "enforce_eager": True, "kv_transfer_config": through_folder(tmp_path / "blocks")}
    first, second = (in_engine(generate_and_count_cached, tmp_path, prompts, **options) for _ in range(2))
    assert (first.cached, second.cached) == (0, 48)
    assert first.steps == second.steps
    assert_logprobs_match(model, second, 2e-4)

    isa, log = cpu_ops.active_isa(), run_engine(None, tmp_path, block_size=32, **options).log
    assert f"its blocks are for {isa} kernels, blocks of 16, torch.float32" in log
    assert f"but this server has {isa} kernels, blocks of 32" in log


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_nixl_moves_blocks_to_a_peer_with_the_same_layout_and_to_no_other(tmp_path):
    pytest.importorskip("nixl")
    model, prompts = build("qwen3"), torch.randint(3, 256, (2, 100)).tolist()
    model.save_pretrained(tmp_path)
    flags = [
        *FLAGS,
        "--enforce-eager",
        "--kv-transfer-config",
        '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}',
    ]

    def start(name, **env):
        env |= {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
        env |= SHARING_CORES | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        # CPU_OPS_ISA is read on import, so that server cannot be a fork.
        return (server.serve if "CPU_OPS_ISA" in env else serve)(
            str(tmp_path), flags, tmp_path / f"{name}.log", env=env
        )

    def split(prefill, decode, prompt):
        handle = complete(prefill, prompt, 1, kv_transfer_params={"do_remote_decode": True})["kv_transfer_params"]
        return complete(decode, prompt, kv_transfer_params=handle)

    with start("prefill") as prefill:
        with start("decode") as decode:
            answer = split(prefill, decode, prompts[0])
            with decode.open("/metrics") as metrics:
                received = re.search(r"external_prefix_cache_hits_total\S* (\d+)", metrics.read().decode())
        assert int(received[1]) >= 96
        assert tokens_of(answer) == greedy_tokens(model, prompts[0])
        with start("other", CPU_OPS_ISA="portable") as other, contextlib.suppress(urllib.error.HTTPError):
            split(prefill, other, prompts[1])
    assert "compatibility hash mismatch" in other.log.read_text()


def configure_with(folder, transfer):
    from vllm.config import KVTransferConfig

    return build_config(folder, kv_transfer_config=KVTransferConfig(kv_role="kv_both", **transfer))


@pytest.mark.parametrize(
    ("transfer", "words"),
    [
        ({"kv_connector": "LMCacheConnectorV1"}, "the KV connector LMCacheConnectorV1"),
        ({"kv_connector": "NixlConnector", "enable_permute_local_kv": True}, "enable_permute_local_kv"),
        (
            {"kv_connector": "NixlConnector", "kv_connector_extra_config": {"enforce_handshake_compat": False}},
            "enforce_handshake_compat=false",
        ),
    ],
    ids=["by token", "permuting", "unchecked"],
)
def test_a_connector_that_cannot_work_with_our_blocks_is_refused(transfer, words, tmp_path):
    configure("qwen3", architectures=["Qwen3ForCausalLM"]).save_pretrained(tmp_path)
    assert f"cpu-ops does not serve {words}" in in_process(configure_with, tmp_path, transfer).outcome
