"""Custom logits processors and prompt embeddings."""

import sys

import pytest

from tests.vllm_plugin.engine import OPTIONS, STEPS, crowd_of_prompts, generate, generate_each, in_engine, with_engine
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_models import build

PROCESSOR = '''
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class Count(LogitsProcessor):
    """Makes a request that asks for it count on from the last token of its prompt."""

    def __init__(self, vllm_config, req_states):
        self.requests, self.staged, self.strides = req_states, {}, {}

    def add_request(self, req_idx, sampling_params):
        self.staged[req_idx] = (sampling_params.extra_args or {}).get("stride")
        return self.staged[req_idx] is not None

    def apply_staged_writes(self):
        self.strides |= self.staged

    def apply(self, logits, ctx):
        for row, request in enumerate(ctx.idx_mapping_np):
            if stride := self.strides[request]:
                prompt = self.requests.prompt_len.np[request]
                steps = self.requests.total_len.gpu[request] - prompt + 1
                logits[row, (self.requests.all_token_ids.gpu[request, prompt - 1] + stride * steps) % 256] = 1e4
        return logits
'''
STRIDES = [3, None, 1, None]


def count_and_do_not(llm, prompts):
    samplings = [{"temperature": 0, "extra_args": {"stride": stride}} for stride in STRIDES]
    return generate_each(llm, prompts, samplings) | {"plain": generate(llm, prompts)["steps"]}


def serve_with_packages(folder, prompts, options):
    sys.path.append(f"{folder}/packages")
    return with_engine(count_and_do_not, folder, [prompts], OPTIONS | options)


@pytest.mark.parametrize("way", ["entry point", "flag"])
def test_a_logits_processor_steers_the_requests_that_ask_for_it(way, tmp_path):
    build("qwen3").save_pretrained(tmp_path)
    package = tmp_path / "packages/counting-1.0.dist-info"
    package.mkdir(parents=True)
    (package.parent / "counting.py").write_text(PROCESSOR)
    (package / "METADATA").write_text("Name: counting\nVersion: 1.0\n")
    if way == "entry point":
        (package / "entry_points.txt").write_text("[vllm.logits_processors]\ncount = counting:Count\n")
    options = {"logits_processors": ["counting:Count"]} if way == "flag" else {"enforce_eager": True}
    result = in_process(serve_with_packages, str(tmp_path), crowd_of_prompts(), options)

    for stride, prompt, steps, plain in zip(STRIDES, result.prompts, result.steps, result.plain, strict=True):
        if stride:
            assert [token for token, _ in steps] == [(prompt[-1] + stride * (i + 1)) % 256 for i in range(STEPS)]
        assert (steps == plain) == (not stride)


def by_tokens_and_by_embeddings(llm, prompts, table):
    whole = [{"prompt_embeds": table[prompt]} for prompt in prompts]
    # Every other position has a token, and a wrong embedding beside it. The others have it the other way round.
    is_token = [i % 2 == 0 for i in range(len(prompts[1]))]
    mixed = {
        "prompt_embeds": table[[0 if keep else token for token, keep in zip(prompts[1], is_token, strict=True)]],
        "prompt_token_ids": [token if keep else 0 for token, keep in zip(prompts[1], is_token, strict=True)],
        "prompt_is_token_ids": is_token,
    }
    return {
        "tokens": generate(llm, prompts)["steps"],
        "embeddings": generate(llm, [whole[0], whole[1], prompts[2], whole[3]])["steps"],
        "mixed": generate(llm, [mixed])["steps"][0],
    }


@pytest.mark.parametrize(
    ("family", "is_eager"),
    [("qwen3", True), ("qwen3", False), ("llama", False)],
)
def test_a_prompt_of_embeddings_gives_the_bits_of_its_tokens(family, is_eager, tmp_path):
    model = build(family)
    model.save_pretrained(tmp_path)
    table, options = model.get_input_embeddings().weight.data, {"enable_prompt_embeds": True, "enforce_eager": is_eager}
    result = in_engine(by_tokens_and_by_embeddings, tmp_path, crowd_of_prompts(), table, dtype="float32", **options)
    assert result.embeddings == result.tokens
    assert result.mixed == result.tokens[1]
    assert ("Decode steps are replayed" in result.log) != is_eager
