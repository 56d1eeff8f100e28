"""By default a model's MTP head drafts, whether it is in a checkpoint or in a GGUF file."""

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.cases import slow_among
from tests.vllm_plugin.checkpoints.gguf import models
from tests.vllm_plugin.checkpoints.gguf.files import convert_checkpoint
from tests.vllm_plugin.checkpoints.gguf.test_gguf import on_two_ranks
from tests.vllm_plugin.engine import STEPS, assert_logprobs_match, generate, in_engine, run_engine, some_prompts
from tests.vllm_plugin.layers.test_encoders import REAL, qwen2_vl
from tests.vllm_plugin.speculation import heads
from tests.vllm_plugin.speculation.streams import (
    VOCABULARY,
    assert_same_answers,
    note_drafts,
    save_tokenizer,
    serve_streams,
)

NAMES = ["qwen35", "qwen35moe", "qwen3next", "glm4moe", "deepseek2"]
OPTIONS = {"dtype": "float32", "num_gpu_blocks_override": 64, "seeds": [0]}


def check(name, path, head):
    result = serve_streams(path, "auto", **OPTIONS)
    assert "Speculation drafts from n-grams and the model's MTP head" in result.log
    assert "Decode steps are replayed" in result.log
    assert "Draft steps are replayed" in result.log
    assert_same_answers(result, serve_streams(path, "off", **OPTIONS))
    heads.assert_same_logits(head, result.draft_logits)


@pytest.mark.parametrize("name", slow_among(NAMES, *NAMES[1:]))
def test_a_head_in_a_checkpoint(name, tmp_path):
    model = models.build(name, vocab_size=VOCABULARY, eos_token_id=256)
    model.save_pretrained(tmp_path)
    models.edit_config(tmp_path, models.PUBLISHED.get(name, {}))
    save_tokenizer(tmp_path)
    check(name, tmp_path, heads.PublishedMtp(name, model, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "glm4moe"])
def test_a_head_in_a_file(name, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    models.save(name, model := models.build(name), tmp_path / "checkpoint")
    head = heads.PublishedMtp(name, model, tmp_path / "checkpoint")
    check(name, convert_checkpoint(tmp_path), head)


@pytest.mark.slow
def test_the_head_of_a_large_model_runs_on_a_4_bit_copy(tmp_path):
    (model := models.build("qwen35moe", vocab_size=VOCABULARY, eos_token_id=256)).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    head = heads.PublishedMtp("qwen35moe", model, tmp_path)
    result = serve_streams(tmp_path, "auto", counts_as_large=True, **OPTIONS)
    assert "MTP head, with a 4-bit copy" in result.log
    assert_same_answers(result, serve_streams(tmp_path, "off", **OPTIONS))
    for context, guesses, found in result.draft_logits[::20]:
        assert 0.8 < torch.cosine_similarity(head.logits(context, guesses), torch.tensor(found), 0) < 0.9999


def save_with_head(folder):
    (model := models.build("qwen35", vocab_size=VOCABULARY, eos_token_id=256)).save_pretrained(folder)
    heads.PublishedMtp("qwen35", model, folder)
    return model


@pytest.mark.parametrize(
    ("damage", "line"),
    [
        (lambda x: x[:5].clone(), "MTP head does not draft, because it does not load"),
        (lambda x: x * torch.nan, "model's MTP head"),
    ],
    ids=["another shape", "NaN"],
)
def test_a_damaged_head_does_not_stop_the_model(damage, line, tmp_path):
    model, state = save_with_head(tmp_path), load_file(tmp_path / "model.safetensors")
    save_file(
        {name: damage(x) if name == "mtp.fc.weight" else x.clone() for name, x in state.items()}, tmp_path / "new"
    )
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    result = run_engine(None, tmp_path, dtype="float32", enforce_eager=True)
    assert line in result.log
    assert_logprobs_match(model, result, 0.002)


def reload_and_generate(llm, prompts):
    llm.collective_rpc("reload_weights")
    return generate(llm, prompts)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_reloading_a_model_with_a_head(ranks, tmp_path):
    model, options = save_with_head(tmp_path), on_two_ranks() if ranks == 2 else {}
    result = in_engine(reload_and_generate, tmp_path, some_prompts(), dtype="float32", **options)
    assert "model's MTP head" in result.log
    assert_logprobs_match(model, result, 0.002)


@pytest.mark.slow
def test_the_head_of_a_model_that_takes_images(tmp_path):
    """Published checkpoints of Qwen3.5 are of this kind."""
    processor = qwen2_vl()[1]
    text = models.SHAPE | models.QWEN35 | {"vocab_size": VOCABULARY, "eos_token_id": 4, "mtp_num_hidden_layers": 1}
    vision = {
        "depth": 1,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_heads": 2,
        "out_hidden_size": 128,
        "patch_size": 14,
    }
    tokens = {"image_token_id": 0, "video_token_id": 1, "vision_start_token_id": 2, "vision_end_token_id": 3}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, **tokens)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    for_text = models.build("qwen35", vocab_size=VOCABULARY)
    whole.model.language_model.load_state_dict(for_text.model.state_dict())
    whole.lm_head.load_state_dict(for_text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    parts = processor.image_processor, processor.tokenizer, transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(*parts).save_pretrained(tmp_path)
    head = heads.PublishedMtp("qwen35", for_text, tmp_path)
    image = {"image": Image.fromarray(torch.randint(256, (84, 112, 3), dtype=torch.uint8).numpy())}
    with_image = {"prompt": "w1 <|vision_start|><|image_pad|><|vision_end|> w7", "multi_modal_data": image}
    prompts = [torch.randint(10, 256, (n,)).tolist() for n in range(3, 40, 3)]
    options = REAL | {"limit_mm_per_prompt": {"image": 1, "video": 0}}
    result = in_engine(text_and_then_an_image, tmp_path, prompts, with_image, **options)
    assert "Draft steps are replayed" in result.log
    assert_logprobs_match(for_text, result, 0.002)
    heads.assert_same_logits(head, result.draft_logits)
    assert len(result.after_image) == STEPS


def text_and_then_an_image(llm, prompts, with_image):
    llm.collective_rpc(note_drafts)
    result = generate(llm, prompts) | {"draft_logits": llm.collective_rpc(lambda worker: list(worker.draft_logits))[0]}
    return result | {"after_image": generate(llm, [with_image])["steps"][0]}


def test_a_fine_tune_that_has_lost_its_head_drafts_from_n_grams(tmp_path):
    result = run_engine(
        models.build("qwen35", vocab_size=256, mtp_num_hidden_layers=1), tmp_path, dtype="float32", enforce_eager=True
    )
    assert "Speculation drafts from n-grams. It makes no 4-bit copy" in result.log
