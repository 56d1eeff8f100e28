"""Drafts with a model, pass by pass. Its passes have buffers and recordings of their own."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.v1.worker.cpu.input_batch import InputBuffers

from cpu_ops._vllm_plugin.layers.attention.metadata import ReadRows, StepMetadata
from cpu_ops._vllm_plugin.speculation import acceptance
from cpu_ops._vllm_plugin.speculation.drafts import Draft, FinishedStep, Target

# A greedy guess is wrong only if the drafter's error in the logits, about 1 / 4, overturns the lead of its best token.
_GREEDY_SHARPNESS = 4.0

_KEPT_CHOOSERS = 16


class _Chooser:
    """Draws with the random numbers that the target will use, so that a good drafter draws the same tokens.

    Making one takes as long as using it, so it is kept while the same requests draft. `rows` has a request's row in the
    runner's tables for each row of logits.
    """

    def __init__(self, target: Target, rows: tuple[int, ...]) -> None:
        assert target.runner.sampler
        states = target.runner.sampler.sampling_states
        self._positions = np.zeros(len(rows), np.int64)
        self._draw = target.draw(states, np.array(rows), torch.from_numpy(self._positions))
        temperatures = states.temperature_np[list(rows)].tolist()
        self._sharpness = torch.tensor([[1 / x if x else _GREEDY_SHARPNESS] for x in temperatures])

    def draw(self, logits: Tensor, positions: list[int]) -> list[int]:
        self._positions[:] = positions
        return self._draw(logits).sampled_token_ids.view(-1).tolist()

    def confidences(self, logits: Tensor, places: list[int], tokens: list[int]) -> list[float]:
        """The drafter's confidence in the token that it drew at each of these rows of the logits."""
        chances = (logits[places] * self._sharpness[places]).softmax(1).numpy()
        return chances[range(len(places)), [tokens[place] for place in places]].tolist()


class ModelDrafter:
    """Drafts with a model that reads the target's KV cache, and so needs no prefill.

    It writes keys and values only after the last token that the target has computed. The target overwrites those.

    `model` is called with `input_ids` and `positions`, and gives a hidden state for the last token of each request.
    If it gives one for every token, it can check hints.
    """

    # Whether `begin` must be called after every step, even with no drafts, and then makes the first guesses.
    sees_steps = False

    # How far ahead of its position a pass reads each token.
    _token_shift = 0

    def __init__(self, target: Target, model: Any, layer_names: set[str]) -> None:
        runner = self._runner = target.runner
        self._model, self._layer_names = model, layer_names
        self._history = runner.req_states.all_token_ids.numpy()
        self._buffers = InputBuffers(runner.max_num_reqs, runner.max_num_tokens, runner.device)
        self._all_rows = torch.arange(runner.max_num_tokens)
        self.replaying = target.replaying(model) if target.replaying else None
        self._chooser_for = functools.lru_cache(_KEPT_CHOOSERS)(functools.partial(_Chooser, target))

    def bind_kv_cache(self) -> None:
        runner = self._runner
        layers = runner.compilation_config.static_forward_context
        self._layers_by_group = [
            {name: layers[name].impl for name in group.layer_names if name in self._layer_names}
            for group in runner.kv_cache_config.kv_cache_groups
        ]
        self._block_tables = tuple(map(torch.zeros_like, runner.block_tables.input_block_tables))
        self._slots = torch.zeros_like(runner.block_tables.slot_mappings)

    def forget_recordings(self) -> None:
        if self.replaying:
            self.replaying.forget()

    def take_new_weights(self) -> None:
        """Called once the target's weights have been reloaded."""

    def begin(self, step: FinishedStep, drafts: list[Draft]) -> None:
        """Makes the first guess of each draft."""
        if drafts:
            self.extend(drafts)

    def extend(self, drafts: list[Draft]) -> None:
        """Makes one more guess for each draft."""
        rows, ends = np.array([(draft.row, draft.end - self._token_shift) for draft in drafts]).T.copy()
        self._guess(drafts, self._run(rows, ends - 1, ends))

    def extend_with_hints(self, drafts: list[Draft], hints: list[list[int]]) -> None:
        """Speculation for the drafter itself: a pass also reads hints of what each draft goes on with.

        It makes one more guess, and another for each hint that it agrees with. They are those that it would have made
        in passes of their own.
        """
        for draft, own in zip(drafts, hints, strict=True):
            self._history[draft.row, draft.end : draft.end + len(own)] = own
        rows, ends = np.array([(draft.row, draft.end) for draft in drafts]).T.copy()
        self._guess(drafts, self._run(rows, ends - 1, ends + list(map(len, hints))), hints)

    def _run(self, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray, *, may_replay: bool = True) -> Tensor:
        """Runs each request's positions from its start to its end, and returns the logits."""
        replaying = self.replaying if may_replay else None
        hidden_states = self._call(replaying or self._model, rows, starts, ends)
        logits = replaying.latest_logits if replaying else None
        return (self._model.compute_logits(hidden_states) if logits is None else logits)[:, : self._runner.vocab_size]

    def _call(
        self, model: Any, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray, *, is_read: bool = True
    ) -> Tensor:
        runner, buffers, counts = self._runner, self._buffers, ends - starts
        requests, tokens = len(rows), int(counts.sum())
        offsets, seq_lens = buffers.query_start_loc[: requests + 1], buffers.seq_lens[:requests]
        input_ids, positions = buffers.input_ids[:tokens], buffers.positions[:tokens]
        offsets.numpy()[1:], seq_lens.numpy()[:] = counts.cumsum(), ends
        positions.numpy()[:] = concatenated_ranges(starts, counts)
        # An image's placeholder may be outside the vocabulary.
        ids = self._history[rows.repeat(counts), positions.numpy() + self._token_shift]
        input_ids.numpy()[:] = np.where(ids < runner.vocab_size, ids, 0)

        indices = torch.from_numpy(rows)
        tables = runner.block_tables.gather_block_tables(indices, requests, self._block_tables)
        slots = runner.block_tables.compute_slot_mappings(indices, offsets, positions, tokens, self._slots)
        metadata: dict[str, Any] = {}
        read = self._read_rows(offsets, is_read)
        for group, impls in enumerate(self._layers_by_group):
            step = StepMetadata(slots[group], tables[group], offsets, seq_lens, read)
            metadata |= dict.fromkeys(impls, step)
            for impl in impls.values():
                impl.step = step

        with set_forward_context(metadata, runner.vllm_config, num_tokens=tokens):
            return model(**self._arguments(rows, input_ids, positions, offsets))

    def _read_rows(self, query_start_loc: Tensor, is_read: bool) -> ReadRows:
        return ReadRows(self._all_rows[: query_start_loc[-1]], query_start_loc)

    def _arguments(self, rows: np.ndarray, input_ids: Tensor, positions: Tensor, starts: Tensor) -> dict[str, Tensor]:
        """Those of the model. `starts` says where each request's tokens start."""
        return {"input_ids": input_ids, "positions": positions}

    def forget_requests(self) -> None:
        """Called when a row of the runner's tables gets a new request."""
        self._chooser_for.cache_clear()

    def _guess(self, drafts: list[Draft], logits: Tensor, hints: list[list[int]] | None = None) -> None:
        """`logits` has a row for each draft, and then one for each of its hints."""
        pairs = list(zip(drafts, hints or [[]] * len(drafts), strict=True))
        chooser = self._chooser_for(tuple(draft.row for draft, own in pairs for _ in range(1 + len(own))))
        tokens = chooser.draw(logits, [draft.end - 1 + i for draft, own in pairs for i in range(1 + len(own))])
        owners: dict[int, Draft] = {}  # By the row of logits, for those that follow only hints that were right.
        first = 0
        for draft, own in pairs:
            right = next((i for i, hint in enumerate(own) if hint != tokens[first + i]), len(own))
            owners |= dict.fromkeys(range(first, first + right + 1), draft)
            first += 1 + len(own)
        confidences = chooser.confidences(logits, list(owners), tokens)
        for (place, draft), confidence in zip(owners.items(), confidences, strict=True):
            self._history[draft.row, draft.end] = tokens[place]  # Past the request's end, where only drafters read.
            draft.tokens.append(tokens[place])
            draft.evidence.append(acceptance.evidence_of_confidence(confidence))


def concatenated_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts)
