"""Small random models in an engine of their own, in float32, where any slip shows against Transformers."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

from benchmarks.server import LOOPBACK_ONLY

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "initializer_range": 0.1,
}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}

ENGINE = """
import json, sys, vllm
prompts, options = json.loads(sys.argv[2]), json.loads(sys.argv[3])
llm = vllm.LLM(sys.argv[1], skip_tokenizer_init=True, dtype="float32", kv_cache_memory_bytes=1 << 26, **options)
sampling = vllm.SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True, detokenize=False)
outputs = [request.outputs[0] for request in llm.generate([{"prompt_token_ids": p} for p in prompts], sampling)]
[matrices] = llm.apply_model(lambda model: sum(p.numel() for p in model.parameters() if p.dim() == 2))
steps = [[(t, step[t].logprob) for t, step in zip(o.token_ids, o.logprobs)] for o in outputs]
print("RESULT", json.dumps([matrices, steps]))
"""


def engine(model, folder, prompts, options, **env):
    model.save_pretrained(folder)
    env = os.environ | LOOPBACK_ONLY | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | env
    command = [sys.executable, "-c", ENGINE, folder, json.dumps(prompts), json.dumps(options)]
    return subprocess.run(command, capture_output=True, text=True, env=env)


def granite():
    config = transformers.GraniteConfig(
        **SHAPE, **HEADS, residual_multiplier=0.22, attention_multiplier=0.2, tie_word_embeddings=True
    )
    return transformers.GraniteForCausalLM(config)


def gemma():
    """Its two layers have different block tables, which the one compiled graph must keep apart."""
    options = {"head_dim": 24, "sliding_window": 20, "query_pre_attn_scalar": 24, "attn_logit_softcapping": 2.0}
    return transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**SHAPE, **HEADS, **options, attn_implementation="eager")
    )


@pytest.mark.parametrize(("make", "eager"), [(granite, True), (gemma, False)])
def test_logprobs_match_transformers_and_no_plain_weight_is_kept(make, eager, tmp_path):
    model, prompts = make().eval(), [torch.randint(3, 256, (length,)).tolist() for length in (1, 150, 17)]
    result = engine(
        model,
        tmp_path,
        prompts,
        {"enforce_eager": eager, "block_size": 16, "max_num_batched_tokens": 64, "max_num_seqs": 4},
    )
    assert "RESULT" in result.stdout, result.stdout + result.stderr
    assert "9 linear layers, 2 attention layers" in result.stdout
    plain_weights, outputs = json.loads(result.stdout.split("RESULT")[1].splitlines()[0])
    assert plain_weights == 0
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens, logprobs = zip(*output, strict=True)
        expected = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        torch.testing.assert_close(torch.tensor(logprobs), expected[range(6), list(tokens)], atol=1e-4, rtol=0)


def test_what_we_cannot_serve_is_refused_at_start_up(tmp_path):
    result = engine(granite(), tmp_path, [[3]], {"kv_cache_dtype": "fp8", "enforce_eager": True})
    assert "--kv-cache-dtype is fp8, but cpu-ops takes auto" in result.stderr


def test_a_mixture_of_experts_is_refused_at_start_up(tmp_path):
    result = engine(transformers.MixtralForCausalLM(transformers.MixtralConfig(**SHAPE, **HEADS)), tmp_path, [[3]], {})
    assert "cpu-ops does not serve mixtures of experts" in result.stderr
