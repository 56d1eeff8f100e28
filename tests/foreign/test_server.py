"""The `vllm serve` command under emulation, with its HTTP server, its tokenizer and its engine's own process."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest

from cpu_ops._cli.timing.server import serve
from tests.vllm_plugin.engine import (
    SAMPLINGS,
    STEPS,
    assert_logprobs_match,
    assert_sampling_is_obeyed,
    crowd_of_prompts,
)

_MAX_START_SECONDS = 3600


@pytest.fixture(scope="session")
def server(cpu, models, tmp_path_factory):
    flags = ["--kv-cache-memory-bytes", str(1 << 26), "--no-enable-prefix-caching"]
    log, vllm = tmp_path_factory.mktemp(cpu.name) / "server.log", shlex.join(cpu.program("vllm"))
    variables = cpu.variables() | {"VLLM_ENGINE_READY_TIMEOUT_S": str(_MAX_START_SECONDS)}
    with serve(str(models["dense"].folder), flags, log, vllm, variables, _MAX_START_SECONDS) as running:
        yield running


def test_it_serves_the_dense_model(cpu, models, server):
    def complete(prompt, sampling):
        options = {"max_tokens": STEPS, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
        (choice,) = server.post("/v1/completions", prompt=prompt, **options, **sampling)["choices"]
        return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))

    model, prompts = models["dense"], crowd_of_prompts()
    with ThreadPoolExecutor(len(prompts)) as pool:
        together = SimpleNamespace(prompts=prompts, steps=list(pool.map(complete, prompts, SAMPLINGS)))
    assert_logprobs_match(model.reference, together, model.tolerance)
    assert_sampling_is_obeyed(model.reference, together, SAMPLINGS, model.tolerance)
    assert list(map(complete, prompts, SAMPLINGS)) == together.steps
    assert f"cpu-ops: ISA {cpu.isa}, provider native, 5 linear layers, 1 attention layers" in server.log.read_text()


def test_structured_output(server):
    """On Power the install has built xgrammar. What that refuses goes to a library that is missing there."""
    with pytest.raises(HTTPError):
        server.post("/v1/completions", prompt="A colour:", structured_outputs={"regex": "("})
    request = {"prompt": "A colour:", "max_tokens": 8, "structured_outputs": {"choice": ["red", "blue"]}}
    assert server.post("/v1/completions", **request)["choices"][0]["text"] in ("red", "blue")
