"""Reloading weights into layers that are already packed."""

from types import SimpleNamespace

import pytest

from tests.vllm_plugin.checkpoints.test_checkpoints import write
from tests.vllm_plugin.engine import assert_logprobs_match, generate, generate_and_count, in_engine, some_prompts
from tests.vllm_plugin.test_models import build


def before_and_after_reloading(llm, prompts, folder):
    before = generate(llm, prompts)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    llm.reset_prefix_cache()
    return generate_and_count(llm, prompts) | {"before": before["steps"]}


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_reloading_weights(family, tmp_path):
    old, new = (build(family, tie_word_embeddings=True) for _ in range(2))
    old.save_pretrained(tmp_path / "old")
    new.save_pretrained(tmp_path / "new")
    result = in_engine(
        before_and_after_reloading, tmp_path / "old", some_prompts(), str(tmp_path / "new"), dtype="float32"
    )
    assert_logprobs_match(old, SimpleNamespace(prompts=result.prompts, steps=result.before), 2e-4)
    assert_logprobs_match(new, result, 2e-4)
    assert result.plain_weights == 0


def test_reloading_quantised_weights(tmp_path):
    folders = [tmp_path / "old", tmp_path / "new"]
    for folder in folders:
        folder.mkdir()
        model = write("awq", folder)
    result = in_engine(before_and_after_reloading, folders[0], some_prompts(), str(folders[1]), dtype="float16")
    assert_logprobs_match(model, result, 0.03)
