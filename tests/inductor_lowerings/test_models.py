"""Unmodified models from Transformers, compiled against eager."""

import collections
import logging

import pytest
import torch
import transformers as hf
from expecttest import assert_expected_inline

import cpu_ops
from tests.inductor_lowerings.tools import assert_close, fused

SHAPE = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
DECODER = SHAPE | {"num_key_value_heads": 2, "initializer_range": 0.1}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, tie_word_embeddings=True)),
    "qwen2": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**DECODER)),
    "gemma2": lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER, head_dim=16, sliding_window=4)),
    "granite": lambda: hf.GraniteForCausalLM(hf.GraniteConfig(**DECODER, residual_multiplier=0.22, logits_scaling=8.0)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=128, n_embd=64, n_layer=1, n_head=4)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SHAPE)),
}


def build(name, dtype=torch.float32):
    model = MODELS[name]().to(dtype).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Or biases and norms would do nothing.
            parameter.add_(torch.randn_like(parameter) / 8)
    return model


def inputs():
    mask = torch.ones(2, 9, dtype=torch.long)
    mask[1, 6:] = 0
    return torch.randint(128, (2, 9)), mask


def logits(model):
    return lambda tokens, mask: model(tokens, attention_mask=mask).logits


@pytest.mark.parametrize("name", MODELS)
def test_compiled_matches_eager(name):
    model, batch = build(name), inputs()
    expected = logits(model)(*batch)
    compiled = torch.compile(logits(cpu_ops.prepack(model) if name in ("llama", "bert") else model), backend="cpu_ops")
    assert_close(compiled(*batch), expected)
    with torch.profiler.profile() as profile:
        compiled(*batch)
    calls = collections.Counter(event.name for event in profile.events())
    assert calls["cpu_ops::_attention_out"] == (name != "gemma2")  # Its soft-capped attention is no SDPA.
    assert calls["cpu_ops::_linear_out"] >= 5
    assert not [name for name in calls if name.endswith(("::mm", "::addmm")) or "scaled_dot" in name]


def test_what_is_fused_in_each(caplog):
    with caplog.at_level(logging.INFO, "inductor_lowerings"):
        for name in MODELS:
            fused(logits(build(name, torch.bfloat16)), *inputs())
    summaries = [record.message for record in caplog.records if record.name == "inductor_lowerings"]
    assert_expected_inline(
        "\n".join(map(": ".join, zip(MODELS, summaries, strict=True))),
        """\
llama: graph has 7 linear, 5 norm, 2 residual, 1 silu, 1 gate, 1 attention
qwen2: graph has 7 linear, 5 norm, 3 bias, 2 residual, 1 silu, 1 gate, 1 attention
gemma2: graph has 7 linear, 1 gelu_tanh, 1 gate, 1 scale
granite: graph has 7 linear, 5 norm, 3 scale, 2 residual, 1 silu, 1 gate, 1 attention
gpt2: graph has 5 linear, 3 norm, 4 bias, 2 residual, 1 gelu_tanh, 1 attention
bert: graph has 8 linear, 8 bias, 2 residual, 2 gelu, 2 norm, 1 attention""",
    )


def test_generating_needs_no_compilation_for_each_length():
    model, prompt = build("llama"), torch.randint(128, (1, 9))
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    expected = model.generate(prompt, **options)
    model.forward = torch.compile(cpu_ops.prepack(model).forward, backend="cpu_ops", dynamic=True)
    assert torch.equal(model.generate(prompt, **options), expected)
    with torch._dynamo.config.patch(error_on_recompile=True), torch.profiler.profile() as profile:
        model.generate(prompt.repeat(1, 5), **options)
    assert [event.name for event in profile.events()].count("cpu_ops::_attention_out") == 12
