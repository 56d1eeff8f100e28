"""A real `vllm serve` of a real model, compiled, with no flag that concerns us."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cpu_ops
from cpu_ops._cli.timing.server import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 30
STORY = "The lighthouse keeper counted the ships that passed, and wrote each name in a book. "


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("serve")


@pytest.fixture(scope="module")
def server(folder):
    profiler = json.dumps(
        {
            "profiler": "torch",
            "torch_profiler_dir": str(folder),
            "torch_profiler_with_stack": False,
            "torch_profiler_use_gzip": False,
        }
    )
    flags = ["--profiler-config", profiler, "--enable-prompt-tokens-details", "--max-num-batched-tokens", "256"]
    with serve(MODEL, flags, folder / "server.log") as running:
        yield running


def complete(server, prompt, **options):
    return server.post("/v1/completions", prompt=prompt, **{"max_tokens": 16, "temperature": 0} | options)["choices"][0]


def test_one_line_says_what_runs(server):
    lines = re.findall(r"cpu-ops: .*", server.log.read_text())
    layers = f"{4 * LAYERS + 1} linear layers, {LAYERS} attention layers"
    assert lines == [
        f"cpu-ops: ISA {cpu_ops.active_isa()}, provider native, {layers}, {torch.get_num_threads()} threads"
    ]


def test_the_log_names_int12_once_where_it_is_faster(server):
    is_faster = cpu_ops.active_isa() in ("avx2", "avx2_vnni", "avx512_vnni")
    assert server.log.read_text().count("--quantization cpu_int12 is faster") == is_faster


def test_the_log_says_what_was_chosen_and_has_no_useless_warning(server):
    text = server.log.read_text()
    steps = ["cpu-ops runs this model", "Resolved architecture", "cpu-ops: ISA", "The KV cache may grow"]
    steps += ["Directly load" if "Directly load" in text else "Compiling", "Ready. Try"]
    assert re.findall("|".join(steps), text) == steps
    warnings = re.findall(r".*(?:WARNING|Warning|^W\d{4} ).*", text, re.MULTILINE)
    # These are about the machine, or this test's profiler, and each says what to do.
    assert [line for line in warnings if not re.search("ulimit|has AMX|HF_TOKEN|[Pp]rofiler", line)] == []
    assert float(re.search(r"Model loading took (\S+) GiB", text)[1]) < 0.6  # The checkpoint has 0.25 GiB.


def test_the_log_ends_with_a_request_that_works(server):
    words = shlex.split(re.search(r"startup complete.\n.*Ready\. Try: (.*)", server.log.read_text())[1])
    route = words[1].removeprefix(f"http://127.0.0.1:{server.port}")
    assert server.post(route, **json.loads(words[-1]))["choices"][0]["message"]["content"]


def test_a_metric_names_the_release_the_isa_and_the_provider(server):
    [line] = re.findall(r"^cpu_ops_info.*", server.open("/metrics").read().decode(), re.MULTILINE)
    assert line.endswith(f'isa="{cpu_ops.active_isa()}",provider="native",version="{cpu_ops.__version__}"}} 1.0')


def test_it_answers_a_chat(server):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=20)
    assert "Paris" in reply["choices"][0]["message"]["content"]


def test_logprobs_are_as_close_to_float32_as_those_of_transformers_in_bfloat16(server):
    prompt = AutoTokenizer.from_pretrained(MODEL).encode(__doc__ + STORY + json.__doc__)[:300]  # Two chunks.
    choice = complete(server, prompt, logprobs=0, echo=True, return_tokens_as_token_ids=True, ignore_eos=True)
    tokens = torch.tensor([[int(x.removeprefix("token_id:")) for x in choice["logprobs"]["tokens"]]])
    assert tokens[0, :-16].tolist() == prompt

    @torch.inference_mode()
    def logprobs(dtype):
        logits = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)(tokens).logits[0, :-1].float()
        return logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]

    exact = logprobs(torch.float32)
    ours, theirs = (
        (torch.tensor(choice["logprobs"]["token_logprobs"][1:]) - exact).abs(),
        (logprobs(torch.bfloat16) - exact).abs(),
    )
    assert ours.mean() <= 1.25 * theirs.mean()
    assert ours.max() <= 2 * theirs.max()


def test_prefill_is_a_compiled_graph_of_our_kernels_and_decode_replays_them(server, folder):
    complete(server, "Hello there", max_tokens=2, ignore_eos=True)  # The first decode step of a size is recorded.
    server.open("/start_profile", unused=0).close()
    complete(server, "Hello there", max_tokens=2, temperature=0.7, top_p=0.9, ignore_eos=True)
    server.open("/stop_profile", unused=0).close()
    events = [
        event for trace in folder.glob("*.pt.trace.json") for event in json.loads(trace.read_text())["traceEvents"]
    ]

    def named(pattern):
        return [event for event in events if re.match(pattern, event.get("name", ""))]

    [prefill], [decode] = named("## Call CompiledFxGraph"), named("cpu_ops::_replay")
    for step, linears in ((prefill, 4 * LAYERS), (decode, 4 * LAYERS + 1)):  # A replay includes the LM head.
        for op, calls in {"_linear": linears, "_?paged_attention": LAYERS, "_rotary_write": LAYERS}.items():
            assert sum(0 <= event["ts"] - step["ts"] <= step["dur"] for event in named(f"cpu_ops::{op}")) == calls
    assert len(named("cpu_ops::_linear")) == 2 * (4 * LAYERS + 1)
    assert len(named("cpu_ops::_gumbel_sample")) == len(named("cpu_ops::_top_k_top_p")) == 2
    assert not named(r"aten::(mm|addmm|bmm|linear|sort|.*scaled_dot_product.*)$|vllm::unified")


def test_a_cached_prefix_is_used_and_changes_nothing(server):
    first, second = (
        server.post("/v1/completions", prompt="Prefix. " + STORY * 12, temperature=0, logprobs=0) for _ in range(2)
    )
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= 128
    assert first["choices"][0]["logprobs"]["token_logprobs"]
    assert first["choices"] == second["choices"]


def test_requests_in_one_batch_get_their_own_answers(server):
    prompts = ["1, 2, 3, 4, 5,", STORY * 9, "Monday, Tuesday, Wednesday,", "a, b, c, d, e,"]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda prompt: complete(server, prompt, max_tokens=4)["text"], prompts))
    assert together == [complete(server, prompt, max_tokens=4)["text"] for prompt in prompts]


def test_streaming_gives_the_same_text(server):
    with server.open("/v1/completions", prompt=STORY, temperature=0, max_tokens=16, stream=True) as response:
        chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    assert len(chunks) > 1
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == complete(server, STORY)["text"]


def test_sampling_options(server):
    def text(**options):
        return complete(server, STORY, **options)["text"]

    def tokens(prompt=STORY, **options):
        return complete(server, prompt, return_token_ids=True, **options)["token_ids"]

    assert text(temperature=1, seed=1) == text(temperature=1, seed=1) != text(temperature=1, seed=2)
    # Where the largest logits tie, top-k and min-p keep them all, but the smallest top-p keeps only one.
    assert text(temperature=1, seed=1, top_k=1) == text(temperature=1, seed=1, min_p=1)
    assert len({text(temperature=1, seed=seed, top_p=1e-6) for seed in range(4)}) == 1
    logprobs = complete(server, STORY, temperature=1, seed=1, top_p=1e-6, logprobs=2)["logprobs"]
    assert logprobs["token_logprobs"] == [max(step.values()) for step in logprobs["top_logprobs"]]
    assert set(tokens(logit_bias={"500": 100})) == {500}
    assert set(tokens(temperature=1, allowed_token_ids=[300, 400])) <= {300, 400}
    assert len(tokens(logit_bias={"2": 100}, min_tokens=5)) == 6  # Token 2 ends a reply.
    assert len(set(tokens("a a a a a a a a", frequency_penalty=2, repetition_penalty=2))) > len(
        set(tokens("a a a a a a a a"))
    )


def test_structured_output_follows_its_schema(server):
    properties = {"colour": {"enum": ["red", "green"]}, "ripe": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    reply = json.loads(
        complete(server, "An apple, as JSON: ", max_tokens=60, structured_outputs={"json": schema})["text"]
    )
    assert reply["colour"] in ("red", "green")
    assert isinstance(reply["ripe"], bool)
