"""Drafts from a request's own tokens: what followed the last time that it ended as it does now."""

from typing import Any

import torch

from cpu_ops._runtime.library import ops
from cpu_ops._vllm_plugin.speculation import acceptance
from cpu_ops._vllm_plugin.speculation.drafts import Draft


class NgramDrafter:
    def __init__(self, states: Any, shortest: int = 1, longest: int = acceptance.LONGEST_MATCH) -> None:
        """A match has at least `shortest` tokens. Among those of `longest` or more, the latest is taken."""
        self._states, self._history = states, states.all_token_ids.numpy()
        self._shortest, self._longest = shortest, longest

    def extend(self, drafts: list[Draft]) -> None:
        """Fills each draft that has a match. Any guesses that it has must be in the request's history already."""
        ends = torch.tensor([(draft.row, draft.end) for draft in drafts])
        matches = ops._find_ngrams.default(self._states.all_token_ids, ends, self._longest).tolist()
        for draft, (length, follows_at) in zip(drafts, matches, strict=True):
            if length < self._shortest:
                continue
            room = draft.room - len(draft.tokens)
            following = self._history[draft.row, follows_at : min(follows_at + room, draft.end)].tolist()
            for i in range(room):
                token = following[i % len(following)]  # A match that reaches the end is a text that repeats.
                if not 0 <= token < self._states.vocab_size:  # An image's placeholder may have no embedding.
                    break
                draft.tokens.append(token)
                draft.evidence.append(acceptance.evidence_of_match(length + i))
