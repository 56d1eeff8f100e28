"""Models with an encoder, for text, audio or images, against Transformers in float32."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.cases import slow_among
from tests.vllm_plugin.engine import HEADS, SHAPE, STEPS, generate, in_engine

REAL = {"skip_tokenizer_init": False, "dtype": "float32", "max_num_batched_tokens": 2048}
TEXTS = ["Paris is the capital of France.", "Bees make honey, and wax too. " * 20, "No."]


def embed(llm):
    return {"vectors": torch.tensor([output.outputs.embedding for output in llm.embed(TEXTS)])}


def test_embedding():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    result = in_engine(embed, name, **REAL)
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    means = torch.cat([model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in TEXTS])
    torch.testing.assert_close(result.vectors, torch.nn.functional.normalize(means), atol=1e-5, rtol=0)
    assert result.graph.count("paged_attention") == 6


def rerank(llm):
    return {"scores": torch.tensor([output.outputs.score for output in llm.score("Where is Paris?", TEXTS)])}


@pytest.mark.slow
def test_reranking():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    pairs = transformers.AutoTokenizer.from_pretrained(name)(
        ["Where is Paris?"] * 3, TEXTS, return_tensors="pt", padding=True
    )
    torch.testing.assert_close(in_engine(rerank, name, **REAL).scores, model(**pairs).logits[:, 0], atol=1e-3, rtol=0)


def assert_steps_match(steps, logits):
    """`logits` end with those after the last step."""
    tokens, logprobs = zip(*steps, strict=True)
    expected = logits[0, -STEPS - 1 : -1].log_softmax(-1)[range(STEPS), list(tokens)]
    torch.testing.assert_close(torch.tensor(logprobs), expected, atol=2e-3, rtol=0)


def with_steps(prompt, steps):
    return torch.tensor([[*prompt, *(token for token, _ in steps)]])


def test_cross_attention():
    name, start = "openai/whisper-tiny", "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    sounds = [np.sin(np.arange(16000 * seconds) ** 1.1 / (9 * seconds)).astype(np.float32) for seconds in (1, 3)]
    prompts = [{"prompt": start, "multi_modal_data": {"audio": (sound, 16000)}} for sound in sounds]
    result = in_engine(generate, name, prompts, **REAL | {"kv_cache_memory_bytes": 1 << 28})
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    for sound, prompt, steps in zip(sounds, result.prompts, result.steps, strict=True):
        features = extract(sound, sampling_rate=16000, return_tensors="pt")
        assert_steps_match(steps, model(**features, decoder_input_ids=with_steps(prompt, steps)).logits)
    assert result.steps[0] != result.steps[1]


def small_tokenizer(**special):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [*special.values(), "<eos>", *("\n" * count for count in (1, 2, 3, 4)), *(f"w{i}" for i in range(256))][
        :256
    ]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    core.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    tokens = {"eos_token": "<eos>", "pad_token": "<eos>", "extra_special_tokens": special}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **tokens)


def qwen2_vl():
    """Its rotary positions have three axes."""
    names = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    tokenizer = small_tokenizer(**names, vision_start_token="<|vision_start|>", vision_end_token="<|vision_end|>")
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 4, 4]}
    config = transformers.Qwen2VLConfig(
        text_config=SHAPE | HEADS | {"rope_parameters": rope, "bos_token_id": 4, "eos_token_id": 4},
        vision_config={"depth": 2, "embed_dim": 64, "hidden_size": 96, "num_heads": 2},
        **{"image_token_id": 0, "video_token_id": 1, "vision_start_token_id": 2, "vision_end_token_id": 3},
    )
    images = transformers.Qwen2VLImageProcessor(min_pixels=28 * 28, max_pixels=112 * 112)
    processor = transformers.Qwen2VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor())
    return config, processor, "<|vision_start|><|image_pad|><|vision_end|>"


def gemma3(window=20):
    """The tokens of an image see each other."""
    tokenizer = small_tokenizer(
        image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>"
    )
    text = {"head_dim": 24, "sliding_window": window, "layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SHAPE | HEADS | text | {"query_pre_attn_scalar": 24, "pad_token_id": 3},
        vision_config=vision | {"image_size": 56, "patch_size": 14, "vision_use_head": False},
        **{"mm_tokens_per_image": 16, "image_token_index": 0, "boi_token_index": 1, "eoi_token_index": 2},
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    return config, transformers.Gemma3Processor(images, tokenizer, image_seq_length=16), "<start_of_image>"


def gemma4():
    """The tokens of an image see each other only in layers with a window, which limits only the past."""
    names = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "video_token": "<|video|>"}
    tokenizer = small_tokenizer(**names, audio_token="<|audio|>", boa_token="<|audio>", eoa_token="<audio|>")
    text = {"head_dim": 24, "global_head_dim": 32, "sliding_window": 14, "hidden_size_per_layer_input": 0}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "use_bidirectional_attention": "vision"}
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "patch_size": 4, "head_dim": 16}
    config = transformers.Gemma4Config(
        text_config=SHAPE | HEADS | text | {"pad_token_id": 7},
        vision_config=vision | {"num_attention_heads": 2, "num_key_value_heads": 2, "default_output_length": 70},
        **{f"{name}_id": i for i, name in enumerate([*names, "audio_token", "boa_token"])},
        **{"eoa_token_index": 6, "vision_soft_tokens_per_image": 70},
    )
    sizes = {"patch_size": 4, "max_soft_tokens": 70}
    images, videos = transformers.Gemma4ImageProcessor(**sizes), transformers.Gemma4VideoProcessor(**sizes)
    sounds = transformers.Gemma4AudioFeatureExtractor()
    return config, transformers.Gemma4Processor(sounds, images, tokenizer, videos, image_seq_length=70), "<|image|>"


IMAGE_CASES = {
    "qwen2_vl": (qwen2_vl, {}),
    "gemma3": (gemma3, {}),
    "gemma3 with a window shorter than the image": (lambda: gemma3(window=5), {"enforce_eager": True}),
    "gemma3 with a step that would end in the image": (gemma3, {"enforce_eager": True, "max_num_batched_tokens": 64}),
    "gemma4": (gemma4, {"max_num_batched_tokens": 96}),
    "gemma4 with a step too small for the image": (gemma4, {"enforce_eager": True, "max_num_batched_tokens": 32}),
}


def save_model_for_images(make, tmp_path):
    config, processor, placeholder = make()
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if "mm_input_projection" in name:  # It starts at zero.
            torch.nn.init.normal_(parameter, std=0.1)
    # No step may give the token that stands for an image, or in Gemma 4 for a video or a sound.
    model.get_output_embeddings().weight.data[[0, 3, 4] if make is gemma4 else 0] = 0
    model.save_pretrained(tmp_path)
    # vLLM expects the names of published checkpoints.
    state = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    tower = "tower." if make is gemma4 else "tower.vision_model."
    save_file({name.replace("tower.", tower): x for name, x in state.items()}, tmp_path / "model.safetensors")
    processor.save_pretrained(tmp_path)
    return model, processor, placeholder


@pytest.mark.parametrize("case", slow_among(IMAGE_CASES, "gemma3"))
def test_images(case, tmp_path):
    make, options = IMAGE_CASES[case]
    model, processor, placeholder = save_model_for_images(make, tmp_path)
    image = Image.fromarray(torch.randint(256, (84, 112, 3), dtype=torch.uint8).numpy())
    texts = [f"{before} {placeholder} w7 w8" for before in ("w1 w2 w3", "w4 " * 30 + "w5")]
    prompts = [{"prompt": text, "multi_modal_data": {"image": image}} for text in texts]
    result = in_engine(generate, tmp_path, prompts, **REAL | options, limit_mm_per_prompt={"image": 1, "video": 0})

    for text, prompt, steps in zip(texts, result.prompts, result.steps, strict=True):
        inputs = dict(processor(images=image, text=text, return_tensors="pt"))
        assert inputs["input_ids"][0].tolist() == prompt
        del inputs["attention_mask"]
        inputs |= {name: torch.nn.functional.pad(inputs[name], (0, STEPS)) for name in inputs if "token_type" in name}
        assert_steps_match(steps, model(**inputs | {"input_ids": with_steps(prompt, steps)}).logits)
