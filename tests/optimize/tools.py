import copy

import torch
import transformers as hf
from torch._dynamo.utils import counters

import cpu_ops

SHAPE = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
DECODER = SHAPE | {"num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0, "eos_token_id": None}
WHISPER = {
    f"{part}_{name}": x
    for part in ("encoder", "decoder")
    for name, x in {"layers": 3, "attention_heads": 4, "ffn_dim": 88}.items()
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, tie_word_embeddings=True)),
    "mistral": lambda: hf.MistralForCausalLM(hf.MistralConfig(**DECODER, sliding_window=8)),
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=16)),
    "gemma3": lambda: hf.Gemma3ForCausalLM(
        hf.Gemma3TextConfig(
            **DECODER,
            head_dim=16,
            sliding_window=8,
            layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        )
    ),
    "gemma2": lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER, head_dim=16, sliding_window=8)),
    "lfm2": lambda: hf.Lfm2ForCausalLM(hf.Lfm2Config(**DECODER, layer_types=["conv", "full_attention", "conv"])),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4)),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=128, n_embd=64, n_layer=3, n_head=4, initializer_range=0.2, **TOKENS)
    ),
    "bert": lambda: hf.BertModel(hf.BertConfig(**SHAPE, initializer_range=0.2)),
    "roberta": lambda: hf.RobertaForSequenceClassification(hf.RobertaConfig(**SHAPE, initializer_range=0.2)),
    "mpnet": lambda: hf.MPNetModel(hf.MPNetConfig(**SHAPE, initializer_range=0.2)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**SHAPE, image_size=16, patch_size=4)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=128, d_model=64, d_kv=16, num_heads=4, d_ff=88, num_layers=3, **TOKENS)
    ),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(
            vocab_size=128,
            d_model=64,
            num_mel_bins=8,
            max_source_positions=10,
            begin_suppress_tokens=None,
            init_std=0.2,
            **WHISPER,
            **TOKENS,
        )
    ),
}


def twins(name, **options):
    """A small random model, and an optimised copy of it."""
    torch.manual_seed(0)
    plain = MODELS[name]().eval().requires_grad_(False)
    for parameter in plain.parameters():
        if parameter.dim() == 1:  # Or biases and norms would do nothing.
            parameter.add_(torch.randn_like(parameter) / 8)
    return plain, cpu_ops.optimize(copy.deepcopy(plain).requires_grad_(True), **options)


def batch(*lengths, left=False):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = (mask.flip(1) if left else mask).long()
    return {"input_ids": torch.randint(3, 128, mask.shape) * mask, "attention_mask": mask}


def graphs():
    return counters["stats"]["unique_graphs"]


def events(function, *args, **kwargs):
    with torch.profiler.profile(record_shapes=True) as profile:
        function(*args, **kwargs)
    return profile.events()


def is_replayed(function, *args, **kwargs):
    names = [event.name for event in events(function, *args, **kwargs)]
    return "cpu_ops::_replay" in names


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)
