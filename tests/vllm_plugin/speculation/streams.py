"""Serves seeded streams of all kinds of request, which arrive at random and together outgrow the cache."""

import random

import pytest
import tokenizers
import transformers

from tests.vllm_plugin.engine import OPTIONS, in_engine, with_engine
from tests.vllm_plugin.layers import test_hybrids
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_models import build

VOCABULARY = 288
LONGEST = 112
ENGINE = {
    "dtype": "bfloat16",
    "max_model_len": LONGEST,
    "max_num_batched_tokens": 32,
    "num_gpu_blocks_override": 12,
    "skip_tokenizer_init": False,
    "disable_log_stats": False,
}

# Logprobs show every bit of a step's result. Requests without them take the sampler's shortcut.
KINDS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.3, "seed": 1},
    "top-k and top-p": {"temperature": 0.5, "seed": 2, "top_k": 5, "top_p": 0.8},
    "logprobs": {"temperature": 0, "logprobs": 2},
    "prompt logprobs": {"temperature": 0, "logprobs": 0, "prompt_logprobs": 1},
    "min-p and bias": {"temperature": 0.4, "seed": 3, "logprobs": 0, "min_p": 0.2, "logit_bias": {7: 2}},
    "penalties": {"temperature": 0, "logprobs": 1, "repetition_penalty": 1.2, "frequency_penalty": 0.1},
    "presence": {"temperature": 0.3, "seed": 4, "presence_penalty": 0.5},
    "stop strings": {
        "temperature": 1,
        "seed": 5,
        "logprobs": 0,
        "stop": ["ab", "cc"],
        "allowed_token_ids": [64, 65, 66],
    },
    "stop tokens": {"temperature": 1, "seed": 6, "stop_token_ids": list(range(40)), "min_tokens": 4},
    "bad words": {"temperature": 0, "logprobs": 0, "bad_words": ["aaa", "bb"], "allowed_token_ids": [64, 65, 66]},
    "several answers": {"temperature": 0.5, "seed": 7, "n": 3, "logprobs": 0},
    "a grammar": {"temperature": 0.5, "seed": 8, "logprobs": 0, "regex": r"(id=[0-9]{2},){4,9}end"},
    "a greedy grammar": {"temperature": 0, "regex": r"[a-c]{20}-[0-9]{9}"},
    "repetition": {"temperature": 0, "allowed_token_ids": [64, 65], "repetition_detection": (2, 1, 3)},
    "to the end of the context": {"temperature": 0, "max_tokens": None},
}


def save_model(folder, family="llama", **changes):
    """Saves a random model, with a tokenizer that has a token for each byte."""
    save_tokenizer(folder)
    model = (test_hybrids.build if family in test_hybrids.RECURRENT else build)(
        family, vocab_size=VOCABULARY, eos_token_id=256, **changes
    )
    model.save_pretrained(folder)
    return model


def save_tokenizer(folder):
    vocabulary = {byte: i for i, byte in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    spare = [f"<{i}>" for i in range(VOCABULARY - 257)]
    tokenizer.add_special_tokens(["<end>", *spare])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)


def _requests(draw):
    from vllm.sampling_params import (
        RepetitionDetectionParams,
        RequestOutputKind,
        SamplingParams,
        StructuredOutputsParams,
    )

    shared = [draw.randrange(256) for _ in range(40)]  # Its blocks come from the prefix cache.
    for name in draw.sample(list(KINDS), len(KINDS)):
        options = {"max_tokens": draw.randint(4, 60), "ignore_eos": "regex" not in KINDS[name]} | KINDS[name]
        if regex := options.pop("regex", None):
            options["structured_outputs"] = StructuredOutputsParams(regex=regex)
        if repetition := options.get("repetition_detection"):
            options["repetition_detection"] = RepetitionDetectionParams(*repetition)
        prompt = shared[: draw.choice([0, 17, 33])] + [draw.randrange(256) for _ in range(draw.randint(1, 18))]
        yield name, {"prompt_token_ids": prompt}, SamplingParams(**options, output_kind=RequestOutputKind.FINAL_ONLY)


def _plain(logprobs):
    return [{token: (x.logprob, x.rank) for token, x in (step or {}).items()} for step in logprobs or ()]


def serve_a_stream(llm, seed):
    """Returns all that a client sees of each answer, and the tokens of each whole sequence."""
    draw, engine, answers, sequences = random.Random(seed), llm.llm_engine, {}, []
    waiting = list(_requests(draw))
    while waiting or engine.has_unfinished_requests():
        if waiting and draw.random() < 0.25:
            engine.add_request(*waiting.pop())
        if not engine.has_unfinished_requests():
            continue
        for output in engine.step():
            for x in output.outputs:
                ending = x.finish_reason, x.stop_reason
                seen = x.text, list(x.token_ids), ending, _plain(x.logprobs), _plain(output.prompt_logprobs)
                answers[seed, output.request_id, x.index] = seen
                sequences.append([*output.prompt_token_ids, *x.token_ids])
    return answers, sequences


class Liar:
    """A speculator that knows the answers, and drafts any number of their tokens, with lies among them."""

    model = None

    def __init__(self, history, sequences):
        self._history, self._sequences, self._draw = history, sequences, random.Random(0)

    def add_request(self, row):
        pass

    def propose(self, step, drafts):
        return {draft.row: self._guesses(draft) for draft in drafts}

    def _guesses(self, draft):
        past, draw = self._history[draft.row, : draft.start].tolist(), self._draw
        truth = next((x[draft.start :] for x in self._sequences if x[: draft.start] == past), [])
        guesses = [*truth, *draw.choices(range(VOCABULARY), k=draft.room)][: draw.randint(0, draft.room)]
        return [draw.randrange(VOCABULARY) if draw.random() < 0.2 else token for token in guesses]


def install_liar(worker, sequences):
    worker.model_runner.speculator = Liar(worker.model_runner.req_states.all_token_ids.numpy(), sequences)


def note_drafts(worker):
    runner, worker.greedy_drafts, worker.draft_logits = worker.model_runner, [], []

    def guess_and_note(drafts, logits, *hints):
        x, history = drafts[0], runner.req_states.all_token_ids
        worker.draft_logits.append((history[x.row, : x.start].tolist(), list(x.tokens), logits[0].tolist()))
        guess(drafts, logits, *hints)

    def propose_and_note(step, drafts):
        by_row = propose(step, drafts)
        for x in drafts:
            if by_row.get(x.row) and runner.sampler.sampling_states.temperature_np[x.row] == 0:
                worker.greedy_drafts.append((runner.req_states.all_token_ids[x.row, : x.start].tolist(), by_row[x.row]))
        return by_row

    if runner.speculator:
        propose, runner.speculator.propose = runner.speculator.propose, propose_and_note
    if runner.get_draft_model():
        guess, runner.speculator.model._guess = runner.speculator.model._guess, guess_and_note
        if acceptance := getattr(runner.speculator, "_acceptance", None):  # It would soon give up on a random head.
            acceptance.score, runner.speculator._uses_clock = lambda *arguments: None, False


class RandomPace:
    """Ends bursts at random, whatever the machine's load. Each rank draws differently, as its clock would."""

    def __init__(self, rank):
        self._draw, self.lengths = random.Random(rank), []

    def note_drafting(self, seconds):
        pass

    def begin_step(self):
        pass

    def has_time(self, *, is_first, is_typical):
        self.lengths.append(1 if is_first else self.lengths.pop() + 1)
        return self._draw.random() < 0.85


def install_random_pace(worker):
    worker.model_runner._pace = RandomPace(worker.rank)


def _notes(worker):
    """Each greedy draft is a context and the guesses after it. A pass of a drafter has its logits too."""
    return {
        "greedy_drafts": worker.greedy_drafts,
        "draft_logits": worker.draft_logits,
        "burst_lengths": worker.model_runner._pace.lengths,
    }


def _serve_streams(llm, seeds, known_sequences):
    from cpu_ops._vllm_plugin.patches import bursts

    llm.collective_rpc(install_random_pace)
    if known_sequences:
        llm.collective_rpc(install_liar, args=(known_sequences,))
    llm.collective_rpc(note_drafts)
    answers, sequences = {}, []
    for seed in seeds:
        bursts._SLOTS = (24, 3, 64, 12)[seed % 4]  # So small a cache seldom has the usual number to spare.
        more_answers, more_sequences = serve_a_stream(llm, seed)
        answers |= more_answers
        sequences += more_sequences
    counters = {metric.name: metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}
    return llm.collective_rpc(_notes)[0] | {
        "answers": answers,
        "sequences": sequences,
        "drafted": counters.get("vllm:spec_decode_num_draft_tokens", 0),
        "accepted": counters.get("vllm:spec_decode_num_accepted_tokens", 0),
        "preemptions": counters["vllm:num_preemptions"],
        "cached": counters["vllm:prefix_cache_hits"],
    }


def _with_engine_for_a_large_model(*arguments):
    from cpu_ops._vllm_plugin.speculation import choice

    choice._FEWEST_BYTES_OF_WEIGHTS, choice._LARGEST_SHARE_OF_WEIGHTS = 0, 1
    return with_engine(*arguments)


def serve_streams(folder, mode, *, seeds=(0, 1), liar_knows=None, settings=None, counts_as_large=False, **options):
    """`mode` is CPU_OPS_SPECULATE. With `liar_knows`, the sequences of another run, a Liar replaces the speculator."""
    # These are read as the model loads, so the process can still be a fork.
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"CPU_OPS_SPECULATE": mode, **(settings or {})}.items():
            patch.setenv(name, value)
        if counts_as_large:
            arguments = _serve_streams, str(folder), (seeds, liar_knows), OPTIONS | ENGINE | options
            return in_process(_with_engine_for_a_large_model, *arguments)
        return in_engine(_serve_streams, folder, seeds, liar_knows, **ENGINE | options)


def assert_same_answers(result, plain):
    assert len(plain.answers) >= len(KINDS)
    assert result.answers.keys() == plain.answers.keys()
    assert [key for key, answer in result.answers.items() if answer != plain.answers[key]] == []
