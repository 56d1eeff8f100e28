"""The search for n-grams, and the drafts that come of it."""

import random
from types import SimpleNamespace

import pytest
import torch

from cpu_ops._runtime.library import ops
from cpu_ops._vllm_plugin.speculation.drafts import Draft
from cpu_ops._vllm_plugin.speculation.ngram import NgramDrafter


def longest_and_latest_match(tokens, longest):
    ends = range(1, len(tokens))
    matches = [
        [n, end] for end in ends for n in range(1, min(longest, end) + 1) if tokens[end - n : end] == tokens[-n:]
    ]
    return max(matches, default=[0, 0])


def test_the_search_finds_the_longest_match_and_then_the_latest():
    draw = random.Random(0)
    history = torch.tensor([draw.choices(range(size), k=40) for size in (1, 2, 3, 30)], dtype=torch.int32)
    ends = [(row, end) for row in range(4) for end in range(1, 41)]
    for longest in (1, 4, 99):
        expected = [longest_and_latest_match(history[row, :end].tolist(), longest) for row, end in ends]
        assert ops._find_ngrams(history, torch.tensor(ends), longest).tolist() == expected


@pytest.mark.parametrize("end", [(2, 1), (-1, 1), (0, 9), (0, 0)])
def test_an_end_outside_the_history_is_refused(end):
    with pytest.raises(ValueError, match="all_token_ids"):
        ops._find_ngrams(torch.zeros(2, 8, dtype=torch.int32), torch.tensor([end]), 4)


@pytest.mark.parametrize(
    ("context", "guesses"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 2, 9, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 1, 2], [3, 1, 2, 3]),
        ([1, 2, 3], []),
        ([1, 2, 10, 4, 1], [2]),
    ],
    ids=["a quotation", "a cycle", "no match", "a token with no embedding"],
)
def test_a_draft_is_what_followed_the_match(context, guesses):
    states = SimpleNamespace(all_token_ids=torch.tensor([context], dtype=torch.int32), vocab_size=10)
    NgramDrafter(states).extend([draft := Draft(row=0, start=len(context), room=4)])
    assert draft.tokens == guesses
