"""Whatever is drafted, a client sees the tokens and logprobs that it would see without speculation, bit for bit."""

import pytest
import torch

from tests.cases import slow_among
from tests.vllm_plugin.checkpoints.gguf.test_gguf import on_two_ranks
from tests.vllm_plugin.engine import in_engine
from tests.vllm_plugin.layers.test_hybrids import RECURRENT
from tests.vllm_plugin.speculation.streams import assert_same_answers, save_model, serve_streams

SEEDS = range(4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    save_model(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    result = serve_streams(folder, "off", seeds=SEEDS)
    assert result.drafted == 0
    assert "Speculation is off, because of CPU_OPS_SPECULATE=off" in result.log
    return result


@pytest.mark.parametrize("replay", ["on", "off"])
def test_a_drafter_that_lies_at_random(replay, folder, plain):
    result = serve_streams(folder, "auto", seeds=SEEDS, liar_knows=plain.sequences, settings={"CPU_OPS_REPLAY": replay})
    assert_same_answers(result, plain)
    assert 500 < result.accepted < result.drafted - 500
    assert result.preemptions > 0
    assert result.cached > 0


@pytest.mark.parametrize(("mode", "least_share"), [("self", 0.3), ("ngram", 0.1)])
def test_our_drafters(mode, least_share, folder, plain):
    result = serve_streams(folder, mode, seeds=SEEDS)
    assert_same_answers(result, plain)
    assert least_share * result.drafted < result.accepted < result.drafted
    assert result.log.count("Draft steps are replayed") == (mode == "self")
    assert "not replayed" not in result.log


def test_the_default_of_n_grams_with_the_4_bit_copy(folder, plain):
    result = serve_streams(folder, "auto", seeds=SEEDS, counts_as_large=True)
    assert "Speculation drafts from n-grams and a 4-bit copy" in result.log
    assert_same_answers(result, plain)
    assert result.accepted > 0


@pytest.mark.parametrize(
    "family",
    slow_among(["gemma2", "granitemoe", "deepseek_v3"], "deepseek_v3"),
    ids=["a sliding window", "experts", "latent attention"],
)
def test_other_models(family, tmp_path):
    save_model(tmp_path, family)
    options = {"num_gpu_blocks_override": 24}  # Each kind of layer takes blocks of its own.
    plain = serve_streams(tmp_path, "off", **options)
    for result in (
        serve_streams(tmp_path, "auto", liar_knows=plain.sequences, **options),
        serve_streams(tmp_path, "self", **options),
    ):
        assert_same_answers(result, plain)
        assert result.accepted > 0.2 * result.drafted


@pytest.mark.parametrize("family", slow_among(RECURRENT, *(x for x in RECURRENT if x != "qwen3_5_text")))
def test_a_recurrent_state_forgets_rejected_drafts(family, tmp_path):
    save_model(tmp_path, family)
    options = {"num_gpu_blocks_override": 24, "enable_prefix_caching": True, "block_size": 16}
    plain = serve_streams(tmp_path, "off", **options)
    result = serve_streams(tmp_path, "auto", liar_knows=plain.sequences, **options)
    assert_same_answers(result, plain)
    assert 200 < result.accepted < result.drafted - 200
    assert "not replayed" not in result.log


@pytest.mark.slow
def test_a_hybrid_on_two_ranks(tmp_path):
    save_model(tmp_path, "qwen3_next")
    options = on_two_ranks() | {"num_gpu_blocks_override": 24}
    plain = serve_streams(tmp_path, "off", **options)
    result = serve_streams(tmp_path, "auto", liar_knows=plain.sequences, **options)
    assert_same_answers(result, plain)
    assert result.accepted > 200


def guesses_with_and_without_hints(llm):
    from vllm import SamplingParams

    from cpu_ops._vllm_plugin.speculation.drafts import Draft

    [runner] = llm.collective_rpc(lambda worker: worker.model_runner)
    llm.llm_engine.add_request(
        "a", {"prompt_token_ids": [5, 6, 7]}, SamplingParams(temperature=0.5, seed=1, max_tokens=50)
    )
    llm.llm_engine.step()
    row, drafter = next(iter(runner.req_states.req_id_to_index.values())), runner.speculator.model

    def guesses(*hints_of_each_pass):
        draft = Draft(row, 4, 8)
        for hints in hints_of_each_pass:
            drafter.extend_with_hints([draft], [hints])
        return draft.tokens

    with torch.inference_mode():
        plain = guesses([], [], [], [])
        return {"plain": plain, "right": guesses(plain[:3]), "wrong": guesses([plain[0], plain[1] ^ 1, plain[2]])}


def test_hints_save_passes_and_change_no_guess(folder, monkeypatch):
    monkeypatch.setenv("CPU_OPS_SPECULATE", "self")
    result = in_engine(guesses_with_and_without_hints, folder, dtype="bfloat16", enforce_eager=True)
    assert len(result.plain) == 4
    assert (result.right, result.wrong) == (result.plain, result.plain[:2])


def test_two_ranks(folder):
    options = on_two_ranks()
    plain = serve_streams(folder, "off", **options)
    for result in (
        serve_streams(folder, "auto", liar_knows=plain.sequences, **options),
        serve_streams(folder, "self", **options),
    ):
        assert_same_answers(result, plain)
        assert result.accepted > 0.2 * result.drafted
