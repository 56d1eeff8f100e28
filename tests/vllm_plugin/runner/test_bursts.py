"""Wherever bursts end, a client sees what it would with one step at a time. And they end in time."""

import pytest
import torch

from tests.vllm_plugin.engine import in_engine
from tests.vllm_plugin.layers import test_hybrids
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.speculation.streams import assert_same_answers, install_random_pace, save_model, serve_streams

SEEDS = range(4)


def test_bursts_change_no_answer(tmp_path):
    torch.manual_seed(0)
    save_model(tmp_path)
    options = {"seeds": SEEDS, "num_gpu_blocks_override": 17}
    plain = serve_streams(tmp_path, "off", settings={"CPU_OPS_REPLAY": "off"}, **options)
    assert plain.burst_lengths == []

    without_drafts = serve_streams(tmp_path, "off", **options)
    assert without_drafts.preemptions > 0
    with_drafts = serve_streams(tmp_path, "auto", liar_knows=plain.sequences, seeds=SEEDS, num_gpu_blocks_override=48)
    assert 500 < with_drafts.accepted < with_drafts.drafted - 500
    for result in without_drafts, with_drafts:
        assert_same_answers(result, plain)
        assert sum(length > 2 for length in result.burst_lengths) > 20
        assert result.cached > 0


def hold_a_conversation(llm):
    """Each turn goes on from the answer before, which has crossed a block. The second turn is aborted in a burst."""
    import vllm

    engine, tokens, turns = llm.llm_engine, list(range(3, 40)), []
    core = engine.engine_core.engine_core
    block_size = core.scheduler.block_size
    llm.collective_rpc(install_random_pace)
    for turn in range(3):
        options = {"temperature": 1, "seed": turn, "logprobs": 0, "ignore_eos": True, "detokenize": False}
        if turn == 1:
            name = engine.add_request("aborted", tokens, vllm.SamplingParams(max_tokens=2 * block_size, **options))
            while (core.scheduler.requests[name].num_output_tokens if engine.step() else 0) < block_size:
                pass
            core._process_aborts_queue = lambda name=name: core.abort_requests([name])
            engine.step()
            engine.abort_request(["aborted"])
        [output] = llm.generate([tokens], vllm.SamplingParams(max_tokens=block_size + 5, **options))
        answer = output.outputs[0]
        turns.append((output.num_cached_tokens > len(tokens) - block_size, answer.token_ids, answer.cumulative_logprob))
        tokens = [*tokens, *answer.token_ids]
    return {"turns": turns, "lengths": llm.collective_rpc(lambda worker: worker.model_runner._pace.lengths)[0]}


def test_a_recurrent_state_is_cached_as_without_bursts(tmp_path, monkeypatch):
    test_hybrids.build("granitemoehybrid").save_pretrained(tmp_path)
    options = {"dtype": "float32", "max_model_len": 512, "enable_prefix_caching": True}
    result = in_engine(hold_a_conversation, tmp_path, **options)
    monkeypatch.setenv("CPU_OPS_REPLAY", "off")
    assert result.turns == in_engine(hold_a_conversation, tmp_path, **options).turns
    assert [is_cached for is_cached, _, _ in result.turns[1:]] == [True, True]
    assert max(result.lengths) > 4


def waits_added(step_times):
    """For each burst, the milliseconds from the end of its first step to its own end, on a clock that is made up."""
    from cpu_ops._vllm_plugin.runner import burst

    pace, now, waits, is_first = burst.Pace(), 0, [], True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(burst.time, "perf_counter", lambda: now / 1e3)
        for drafting, step in step_times:
            pace.note_drafting(drafting / 1e3)
            now += drafting
            pace.begin_step()
            now += step
            waits.append(0 if is_first else waits.pop() + drafting + step)
            is_first = not pace.has_time(is_first=is_first, is_typical=True)
    return waits[:-1]


def time_some_bursts():
    steady = {step: set(waits_added([(0, step)] * 100)) for step in (2, 11, 24, 26)}
    return {"steady": steady, "uneven": waits_added([(14, 6), (0, 4), (0, 4)] * 50)}


def test_a_burst_adds_under_30_ms():
    result = in_process(time_some_bursts)
    assert result.steady == {2: {24}, 11: {22}, 24: {24}, 26: {0}}
    assert 10 < max(result.uneven) < 30
