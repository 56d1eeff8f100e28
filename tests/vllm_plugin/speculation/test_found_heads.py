"""By default a model's MTP head drafts, whether it is in a checkpoint or in a GGUF file."""

import pytest
import torch

from tests.cases import slow_among
from tests.vllm_plugin.checkpoints.gguf import models
from tests.vllm_plugin.checkpoints.gguf.files import convert_checkpoint
from tests.vllm_plugin.engine import run_engine
from tests.vllm_plugin.speculation import heads
from tests.vllm_plugin.speculation.streams import VOCABULARY, assert_same_answers, save_tokenizer, serve_streams

NAMES = ["qwen35", "qwen35moe", "qwen3next", "glm4moe", "deepseek2"]
OPTIONS = {"dtype": "float32", "num_gpu_blocks_override": 64, "seeds": [0]}


def check(name, path, head):
    result = serve_streams(path, "auto", **OPTIONS)
    assert "Speculation drafts from n-grams and the model's MTP head" in result.log
    assert "Decode steps are replayed" in result.log
    assert ("Draft steps are replayed" in result.log) == (name != "glm4moe")  # vLLM does not compile its head.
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


def test_a_fine_tune_that_has_lost_its_head_drafts_from_n_grams(tmp_path):
    result = run_engine(
        models.build("qwen35", vocab_size=256, mtp_num_hidden_layers=1), tmp_path, dtype="float32", enforce_eager=True
    )
    assert "Speculation drafts from n-grams. It makes no 4-bit copy" in result.log
