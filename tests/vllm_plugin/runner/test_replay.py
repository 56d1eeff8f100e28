"""Replay changes no bit, while requests arrive, end and are preempted."""

import random

import pytest
import transformers

from tests.vllm_plugin.engine import HEADS, SAMPLINGS, SHAPE, in_engine

# Only these take the sampler's shortcut. The others ask for logprobs, which show every bit of a step's result.
PLAIN = [*SAMPLINGS, {"temperature": 0.7, "seed": 4}]
WITH_LOGPROBS = [{"temperature": 0, "logprobs": 2}, {"temperature": 0.7, "seed": 5, "logprobs": 0, "min_p": 0.1}]
PENALISED = [{"temperature": 0, "repetition_penalty": 1.5}]

MODELS = {
    "llama": lambda: transformers.LlamaConfig(**SHAPE, **HEADS),
    "qwen3 with a window": lambda: transformers.Qwen3Config(
        **SHAPE, **HEADS, head_dim=24, use_sliding_window=True, sliding_window=24, max_window_layers=0
    ),
    "moe": lambda: transformers.GraniteMoeConfig(**SHAPE, **HEADS, num_local_experts=4, num_experts_per_tok=2),
}


def serve_a_stream(llm):
    """A request arrives every few steps, and together they outgrow the cache."""
    import torch
    import vllm

    from cpu_ops._vllm_plugin.patches import bursts

    bursts._SLOTS = 1  # In long bursts, requests would end before the cache is full.
    draw, engine, answers, preemptions = random.Random(0), llm.llm_engine, {}, 0
    scheduler = engine.engine_core.engine_core.scheduler
    waiting = list(enumerate([*PLAIN, *WITH_LOGPROBS, *PENALISED, *PLAIN, *WITH_LOGPROBS]))
    with torch.profiler.profile() as profile:
        while waiting or engine.has_unfinished_requests():
            if waiting and draw.random() < 0.2:
                name, sampling = waiting.pop(0)
                options = {"max_tokens": draw.randint(5, 60), "ignore_eos": True, "detokenize": False, **sampling}
                prompt = [draw.randrange(3, 256) for _ in range(draw.randint(1, 50))]
                engine.add_request(str(name), {"prompt_token_ids": prompt}, vllm.SamplingParams(**options))
            for output in engine.step():
                [answer] = output.outputs
                logprobs = [{token: x.logprob for token, x in step.items()} for step in answer.logprobs or ()]
                answers[output.request_id] = list(answer.token_ids), logprobs
            preemptions += sum(request.num_preemptions for request in scheduler.waiting)
    return {"answers": answers, "preemptions": preemptions, "ops": {event.name for event in profile.events()}}


def with_replay(setting, folder):
    # The setting is read as the model loads, so the process can still be a fork.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CPU_OPS_REPLAY", setting)
        patch.setenv("CPU_OPS_SPECULATE", "off")  # Drafts would keep most steps off the short way.
        return in_engine(serve_a_stream, folder, dtype="bfloat16", max_model_len=112, num_gpu_blocks_override=10)


@pytest.mark.parametrize("name", MODELS)
def test_replay_changes_no_bit(name, tmp_path):
    transformers.AutoModelForCausalLM.from_config(MODELS[name]()).bfloat16().save_pretrained(tmp_path)
    on, off = with_replay("on", tmp_path), with_replay("off", tmp_path)
    assert len(on.answers) == 15
    assert on.answers == off.answers
    assert on.preemptions > 0
    assert {"cpu_ops::_replay", "cpu_ops::_advance_decode"} <= on.ops - off.ops
    assert on.log.count("Decode steps are replayed") == 1
    assert "not replayed" not in on.log
    assert "go through torch" not in on.log


def test_a_bad_setting_is_refused(tmp_path):
    transformers.AutoModelForCausalLM.from_config(MODELS["llama"]()).save_pretrained(tmp_path)
    assert "CPU_OPS_REPLAY" in with_replay("maybe", tmp_path).log.splitlines()[-1]
