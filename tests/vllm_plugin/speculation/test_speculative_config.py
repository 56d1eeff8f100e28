"""The methods of vLLM's --speculative-config draft what they should, and change no output."""

import pytest

from tests.cases import slow_among
from tests.vllm_plugin.speculation import heads
from tests.vllm_plugin.speculation.streams import assert_same_answers, save_model, serve_streams

DRAFTERS = [
    heads.Eagle3,
    heads.DraftModel,
    heads.Eagle,
    heads.Mtp,
]


@pytest.mark.parametrize("kind", slow_among(DRAFTERS, heads.Eagle, heads.Eagle3, heads.Mtp))
def test_a_drafter_with_weights_of_its_own(kind, tmp_path):
    drafter = kind(tmp_path)
    config = drafter.config | {"num_speculative_tokens": 3}
    result = serve_streams(tmp_path, "off", dtype="float32", speculative_config=config)
    assert_same_answers(result, serve_streams(tmp_path, "off", dtype="float32"))
    assert result.preemptions > 0
    assert result.cached > 0
    assert "Draft steps are replayed" in result.log
    heads.assert_same_logits(drafter, result.draft_logits)


@pytest.mark.slow
def test_gemma_4s_drafter_drafts_what_pays(tmp_path):
    drafter, options = heads.Gemma4(tmp_path), {"dtype": "float32", "num_gpu_blocks_override": 24}
    result = serve_streams(
        tmp_path, "auto", speculative_config=drafter.config | {"num_speculative_tokens": 3}, **options
    )
    assert "Speculation drafts from n-grams and Gemma 4's drafter" in result.log
    assert_same_answers(result, serve_streams(tmp_path, "off", enforce_eager=False, **options))
    heads.assert_same_logits(drafter, result.draft_logits)


def test_ngrams_keep_to_their_limits(tmp_path):
    save_model(tmp_path)
    config = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 3}
    result = serve_streams(tmp_path, "off", speculative_config=config, enforce_eager=True)
    assert_same_answers(result, serve_streams(tmp_path, "off", enforce_eager=True))
    assert result.accepted > 0
    assert max(len(guesses) for _, guesses in result.greedy_drafts) == 4
    for context, guesses in result.greedy_drafts:
        assert (*context[-2:], guesses[0]) in zip(context, context[1:], context[2:], strict=False)
