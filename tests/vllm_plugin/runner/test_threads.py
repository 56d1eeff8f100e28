"""All that an answer holds is the same in any crowd, on thread counts that split a row between two threads."""

import pytest
import torch

from tests.vllm_plugin.engine import in_engine
from tests.vllm_plugin.test_models import build

WIDE = {"hidden_size": 640, "intermediate_size": 2560, "num_hidden_layers": 1, "vocab_size": 2000}
REQUESTS = [
    {"temperature": 0, "logprobs": 5, "prompt_logprobs": 3},
    {"temperature": 0, "logprobs": 20, "prompt_logprobs": 20},
    {"temperature": 0.8, "seed": 1, "logprobs": 1, "min_p": 0.01, "repetition_penalty": 1.2},
    {"temperature": 1, "seed": 2, "top_p": 0.9},
]


def answer(llm, prompts, requests):
    import vllm

    params = [vllm.SamplingParams(max_tokens=8, ignore_eos=True, detokenize=False, **x) for x in requests]
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    return [repr((x.prompt_logprobs, x.outputs[0].token_ids, x.outputs[0].logprobs)) for x in outputs]


def together_and_alone(llm, prompts):
    requests = REQUESTS * (len(prompts) // len(REQUESTS))
    alone = [answer(llm, [prompt], [request])[0] for prompt, request in zip(prompts, requests, strict=True)]
    return {"together": answer(llm, prompts, requests), "alone": alone, "threads": torch.get_num_threads()}


@pytest.mark.parametrize(
    ("family", "dtype", "eager"),
    [
        ("qwen3", "float32", True),
        ("qwen3", "bfloat16", True),  # It has many ties among its likeliest tokens.
        ("gemma2", "float32", True),
        ("qwen2_moe", "float32", True),
        ("qwen3", "bfloat16", False),
        ("gemma2", "float32", False),
    ],
)
def test_on_three_and_six_threads(family, dtype, eager, tmp_path):
    build(family, **WIDE).save_pretrained(tmp_path)
    prompts = [torch.randint(3, 2000, (length,)).tolist() for length in (41, 29, 1, 70, 13, 5, 37, 2)]
    options = {"dtype": dtype, "enforce_eager": eager, "enable_prefix_caching": False, "max_model_len": 128}
    options |= {"max_num_seqs": 8, "max_num_batched_tokens": 128}
    for threads in (3, 6):
        env = {"OMP_NUM_THREADS": str(threads), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        result = in_engine(together_and_alone, tmp_path, prompts, env=env, **options)
        assert result.threads == threads
        assert result.together == result.alone
