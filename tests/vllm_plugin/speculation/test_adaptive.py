"""What `auto` drafts, for made-up texts and step times. No clock is read."""

import random
from types import SimpleNamespace

import torch

from cpu_ops._vllm_plugin.speculation.config import MOST_DRAFTS
from cpu_ops._vllm_plugin.speculation.drafts import Draft, FinishedStep
from cpu_ops._vllm_plugin.speculation.ngram import NgramDrafter
from cpu_ops._vllm_plugin.speculation.speculators import AdaptiveSpeculator

LEARNING_STEPS, STEPS = 50, 150
LENGTH = STEPS * (1 + MOST_DRAFTS) + 32


def roofline(free_rows):
    """Memory is the bound for that many rows, and then arithmetic."""
    return lambda rows: 0.03 * max(1, rows / free_rows)


def speed_up(texts, seconds_of):
    """Generates the start of each text, and returns the tokens a second, after learning, over those without drafts."""
    lengths = torch.full((len(texts),), 16, dtype=torch.int32)
    states = SimpleNamespace(all_token_ids=torch.tensor(texts, dtype=torch.int32), total_len=lengths, vocab_size=9999)
    speculator = AdaptiveSpeculator(SimpleNamespace(req_states=states), NgramDrafter(states), None)
    rows, guesses, seconds = range(len(texts)), {}, 0
    for row in rows:
        speculator.add_request(row)
    for step in range(STEPS):
        if step == LEARNING_STEPS:
            starts, seconds = lengths.clone(), 0
        batch = SimpleNamespace(num_reqs=len(rows), num_tokens=len(rows) + sum(map(len, guesses.values())))
        batch.seq_lens, seconds = lengths, seconds + seconds_of(batch.num_tokens)
        for row in rows:
            following, own = texts[row][lengths[row] :], guesses.get(row, [])
            lengths[row] += 1 + next((i for i, guess in enumerate(own) if guess != following[i]), len(own))
        drafts = [Draft(row, int(lengths[row]), MOST_DRAFTS) for row in rows]
        guesses = speculator.propose(FinishedStep(batch, None, seconds_of(batch.num_tokens)), drafts)
    return int((lengths - starts).sum()) / seconds / (len(rows) / seconds_of(len(rows)))


def quoting(seed, change=0.05):
    """A passage over and over, in which some tokens change each time."""
    draw, text = random.Random(seed), random.Random(seed).choices(range(9999), k=16)
    while len(text) < LENGTH:
        text.append(draw.randrange(9999) if draw.random() < change else text[-16])
    return text


def misleading(seed):
    """With so few tokens there is always a match, and what follows it is a toss-up."""
    return random.Random(seed).choices(range(8), k=LENGTH)


def test_a_request_that_quotes_gets_long_drafts_while_rows_are_free():
    assert speed_up([quoting(0)], roofline(free_rows=16)) > 5


def test_drafts_get_shorter_when_rows_cost_more():
    assert speed_up([quoting(0)], roofline(free_rows=4)) > 2.5


def test_drafts_stop_when_they_fail():
    assert speed_up([misleading(0)], roofline(free_rows=1)) > 0.97


def test_a_batch_that_is_bound_by_arithmetic_loses_next_to_nothing():
    assert speed_up([quoting(seed, change=0.2) for seed in range(32)], roofline(free_rows=4)) > 0.97


def test_spare_rows_go_to_the_request_whose_drafts_are_right():
    assert speed_up([quoting(0), *map(misleading, range(3))], roofline(free_rows=8)) > 1.5
