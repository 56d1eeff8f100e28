"""No request ends the engine, spoils its neighbours' answers, or gets a made-up one."""

import json
import math
import random
import shutil
import urllib.error

import pytest
import torch

from tests.vllm_plugin.engine import generate, in_engine
from tests.vllm_plugin.layers.test_lora import TARGETS, save_adapter
from tests.vllm_plugin.process import serve
from tests.vllm_plugin.speculation.streams import install_liar, save_model
from tests.vllm_plugin.test_models import build

VOCABULARY, CONTEXT = 1100, 64
ENGINE = {"dtype": "bfloat16", "max_model_len": CONTEXT, "skip_tokenizer_init": False}
NEIGHBOUR = [5, 9, 7, 5, 9, 7]
HUGE = [(1 << 31) - 1, 1 << 31, (1 << 63) - 1, 1 << 63, 1 << 64]
ODD_FLOATS = [0.0, 1e-46, 1e-38, 1e-9, 1.0, 2.0, -2.0, 1e30, 1e39, 1e308, math.inf, -math.inf, math.nan]
TOKEN_LISTS = [
    [],
    [0],
    [64],
    [64, 64],
    [-1],
    [VOCABULARY],
    HUGE[1:2],
    *(list(range(n)) for n in (128, 129, 1024, 1025)),
]

# For each of vLLM's sampling parameters: values within its limits, at them, and past them.
VALUES = {
    "n": [0, 1, 5],
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "repetition_penalty"], ODD_FLOATS),
    **dict.fromkeys(["temperature", "top_p", "min_p"], ODD_FLOATS),
    "top_k": [-2, -1, 0, 1, VOCABULARY, VOCABULARY + 1, *HUGE],
    "seed": [-1, 0, -(1 << 63), -(1 << 63) - 1, *HUGE],
    "max_tokens": [None, 0, 1, CONTEXT, *HUGE],
    "min_tokens": [-1, 1, 4, CONTEXT, *HUGE],
    **dict.fromkeys(["logprobs", "prompt_logprobs"], (-2, -1, 0, 20, VOCABULARY, VOCABULARY + 1, *HUGE[:2])),
    **dict.fromkeys(["stop_token_ids", "allowed_token_ids", "logprob_token_ids"], TOKEN_LISTS),
    "trace_decode_token_ids": TOKEN_LISTS[:3],
    "logit_bias": [*(dict.fromkeys(x, 1.0) for x in TOKEN_LISTS), *({64: x} for x in ODD_FLOATS)],
    "bad_words": [[""], ["a"], ["aa", "b"], ["<beyond>"], ["a" * 2000], [str(i) for i in range(200)]],
    "stop": ["", "a", ["a" * 5000]],
    "prompt_logprob_start": [-1, 0, 1, *HUGE],
    "prompt_logprob_token_ids": [[[0]], [[0, -1]] * 2, [[VOCABULARY]] * 2],
    "routed_experts_prompt_start": [-1, 1, *HUGE],
    "thinking_token_budget": [0, *HUGE],
    "stream_interval": [0, 1, *HUGE],
    "structured_outputs": [{"choice": ["a"]}, {"regex": "b{3}"}, {"regex": "("}, {"json_object": True}],
    "repetition_detection": [{"max_pattern_size": x, "min_count": x} for x in (2, *HUGE[:3])],
    "extra_args": [{"x": 1 << 70}, {"kv_transfer_params": {"do_remote_prefill": True}}],
    **dict.fromkeys(
        [
            *("ignore_eos", "detokenize", "skip_special_tokens", "spaces_between_special_tokens", "flat_logprobs"),
            *("include_stop_str_in_output", "skip_reading_prefix_cache", "watermarking", "skip_clone"),
        ],
        (False, True),
    ),
}
# These choose how the front end hands out an answer, or are its own.
NOT_DRAWN = {"output_kind", "output_text_buffer_length"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer has one token more than its model."""
    import transformers

    torch.manual_seed(0)
    save_model(folder := tmp_path_factory.mktemp("model"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*(f"<x{i}>" for i in range(VOCABULARY - len(tokenizer))), "<beyond>"])
    tokenizer.save_pretrained(folder)
    build("llama", vocab_size=VOCABULARY, eos_token_id=256).save_pretrained(folder)
    return folder


def _params(options):
    from vllm import sampling_params

    classes = {"structured_outputs": "StructuredOutputsParams", "repetition_detection": "RepetitionDetectionParams"}
    built = {name: getattr(sampling_params, cls)(**options[name]) for name, cls in classes.items() if name in options}
    return sampling_params.SamplingParams(**{"max_tokens": 5} | options | built)


def send_odd_requests(llm, crowds):
    """Each value goes alone, and then among others. An error in `step` is what would end a server."""
    import vllm

    draw, engine, endings = random.Random(0), llm.llm_engine, []
    singles = [{name: value} for name, values in VALUES.items() for value in values]
    mixtures = [{x: draw.choice(VALUES[x]) for x in draw.sample(list(VALUES), 3)} for _ in range(crowds)]
    pairs = [{"min_tokens": 4, name: x} for name in ("stop_token_ids", "allowed_token_ids") for x in TOKEN_LISTS]
    pairs += [{"max_tokens": x, "min_tokens": x} for x in HUGE]
    requests, neighbours = singles + pairs + mixtures, set()
    for start in range(0, len(requests), 6):
        engine.add_request("neighbour", {"prompt_token_ids": NEIGHBOUR}, _params({"temperature": 0, "logprobs": 3}))
        for i, options in enumerate(requests[start : start + 6]):
            try:
                engine.add_request(f"{start + i}", {"prompt_token_ids": [1, 2, 3]}, _params(options))
            except (ValueError, vllm.exceptions.VLLMValidationError):
                endings.append("refused")
        while engine.has_unfinished_requests():
            for output in (x for x in engine.step() if x.finished):
                endings.append(output.outputs[0].finish_reason)
                if output.request_id == "neighbour":
                    neighbours.add(repr(output.outputs[0].logprobs))
    fields = {name for name in vllm.SamplingParams.__struct_fields__ if not name.startswith("_")}
    return {"endings": endings, "neighbours": neighbours, "fields": fields}


def test_every_sampling_parameter_at_and_past_its_limits(folder):
    result = in_engine(send_odd_requests, folder, 900, max_logprobs=VOCABULARY + 1, **ENGINE)
    assert result.fields == VALUES.keys() | NOT_DRAWN
    assert len(result.neighbours) == 1
    assert min(result.endings.count("refused"), result.endings.count("length")) > 200


def answers_to(llm, requests):
    outputs = llm.generate([{"prompt_token_ids": NEIGHBOUR}] * len(requests), list(map(_params, requests)))
    return [(list(x.token_ids), x.finish_reason, x.stop_reason) for x in (output.outputs[0] for output in outputs)]


def run_out_of_tokens(llm):
    """Token 64 is "a"."""
    only_a = {"allowed_token_ids": [64], "temperature": 0}
    requests = [only_a | {"bad_words": ["a"]}, only_a | {"bad_words": ["aaa"]}, only_a, {"allowed_token_ids": [0]}]
    plain = answers_to(llm, requests)
    llm.collective_rpc(install_liar, args=([NEIGHBOUR + [64] * 5],))
    return {"plain": plain, "with_drafts": [answers_to(llm, requests) for _ in range(4)]}


def test_a_request_with_no_token_left_fails_where_that_happens(folder):
    result = in_engine(run_out_of_tokens, folder, **ENGINE)
    endings = [(tokens, ending) for tokens, ending, _ in result.plain]
    assert endings == [([], "error"), ([64, 64], "error"), ([64] * 5, "length"), ([0] * 5, "length")]
    assert result.plain[0][2].startswith("No token is left to sample")
    assert result.with_drafts == [result.plain] * 4


def answer_greedily(llm):
    return {"answers": answers_to(llm, [{"temperature": 0}])}


def test_nan_logits_fail_the_request(tmp_path):
    model = build("llama")
    model.model.embed_tokens.weight.data[7] = math.nan
    model.save_pretrained(tmp_path)
    [(tokens, ending, reason)] = in_engine(answer_greedily, tmp_path, enforce_eager=True).answers
    assert (tokens, ending) == ([], "error")
    assert "logits are NaN" in reason


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    flags = ["--enforce-eager", "--enable-lora", "--max-loras=1", "--kv-cache-memory-bytes=67108864", "--block-size=16"]
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serve(folder, [*flags, "--dtype=float16"], tmp_path_factory.mktemp("server") / "log", env) as server:
        yield server


def ask(server, **options):
    """Returns the logprobs, or the status and the message of an error."""
    try:
        answer = server.post(
            "/v1/completions", prompt=NEIGHBOUR * 8, max_tokens=4, temperature=0, logprobs=0, **options
        )
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["error"]["message"]
    return answer["choices"][0]["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias has 1025 tokens, but may have at most 1024"),
        ({"allowed_token_ids": list(range(1025))}, "allowed_token_ids has 1025 tokens"),
        ({"allowed_token_ids": [64], "bad_words": ["a"]}, "No token is left to sample"),
    ],
)
def test_the_server_answers_400_and_goes_on(server, options, words):
    before = ask(server)
    status, message = ask(server, **options)
    assert status == 400
    assert words in message
    assert ask(server) == before


def load(server, name, folder, write=True, **options):
    if write:
        shutil.rmtree(folder / name, ignore_errors=True)
        save_adapter(build("llama"), TARGETS[0], folder / name)
    server.open("/v1/load_lora_adapter", lora_name=name, lora_path=str(folder / name), **options).close()


def test_an_evicted_adapter_whose_files_have_gone_fails_only_its_requests(server, tmp_path):
    load(server, "x", tmp_path)
    load(server, "y", tmp_path)
    (tmp_path / "x").rename(tmp_path / "away")
    status, message = ask(server, model="x")
    assert (status, message.startswith("The adapter x does not load")) == (400, True)
    assert len(ask(server, model="y")) == 4
    # The failed request must have left nothing in the prefix cache.
    (tmp_path / "away").rename(tmp_path / "x")
    assert ask(server, model="x") == ask(server, model="x", cache_salt="fresh")


@pytest.mark.parametrize("in_place", [False, True])
def test_an_adapter_that_is_loaded_again_does_not_get_the_old_ones_prefix(server, in_place, tmp_path):
    name = f"again-{in_place}"
    load(server, name, tmp_path)
    old = ask(server, model=name)
    if not in_place:
        server.open("/v1/unload_lora_adapter", lora_name=name).close()
    load(server, name, tmp_path, load_inplace=in_place)
    assert ask(server, model=name) == ask(server, model=name, cache_salt="fresh") != old


def two_adapters_in_one_step(llm, folder):
    from vllm.lora.request import LoRARequest

    adapters = [LoRARequest("gone", 1, f"{folder}/gone"), LoRARequest("x", 2, f"{folder}/x"), None]
    together = llm.generate([{"prompt_token_ids": NEIGHBOUR}] * 3, _params({"temperature": 0}), lora_request=adapters)
    alone = [generate(llm, [NEIGHBOUR], lora_request=adapter)["steps"][0] for adapter in adapters[1:]]
    return {
        "together": [list(x.outputs[0].token_ids) for x in together],
        "alone": [[t for t, _ in x[:5]] for x in alone],
    }


def test_the_neighbours_of_an_adapter_that_does_not_load_go_on(folder, tmp_path):
    save_adapter(build("llama"), TARGETS[0], tmp_path / "x")
    options = ENGINE | {"enable_lora": True, "max_loras": 2, "enforce_eager": True}
    result = in_engine(two_adapters_in_one_step, folder, str(tmp_path), **options)
    assert result.together == [[], *result.alone]
