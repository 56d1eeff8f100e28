"""The served model drafts for itself, with a 4-bit copy of its weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.models.interfaces import requires_raw_input_tokens

from cpu_ops._vllm_plugin import follows
from cpu_ops._vllm_plugin.speculation.draft_model import ModelDrafter
from cpu_ops._vllm_plugin.speculation.drafts import Target
from cpu_ops._vllm_plugin.speculation.four_bits import FourBitCopy


class _OnCopy:
    """Stands in for the target in a draft pass."""

    def __init__(self, target: Any, copy: FourBitCopy, takes_embeddings: bool) -> None:
        """A model that can take images was compiled for embeddings, and not for tokens."""
        self._target, self._copy, self._takes_embeddings = target, copy, takes_embeddings

    def __call__(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        inputs: dict[str, Tensor | None] = {"input_ids": input_ids, "inputs_embeds": None}
        if self._takes_embeddings:
            inputs["inputs_embeds"] = self._target.embed_input_ids(input_ids)
            inputs["input_ids"] = input_ids if requires_raw_input_tokens(self._target) else None
        with self._copy:
            return self._target(**inputs, positions=positions, intermediate_tensors=None)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        with self._copy:
            return self._target.compute_logits(hidden_states)


class SelfDrafter(ModelDrafter):
    def __init__(self, target: Target) -> None:
        runner: Any = target.runner
        self.copy, self._target = FourBitCopy(), target.model
        self.copy.make(target.model)
        model = _OnCopy(target.model, self.copy, runner.uses_inputs_embeds)
        super().__init__(target, model, set(runner.compilation_config.static_forward_context))
        self._rope = runner.model_state.rope_state  # Set if a position has several axes.
        self._positions = torch.zeros_like(self._rope.positions if self._rope else torch.empty(0))

    @follows("vllm.v1.worker.cpu.rope:RopeState.prepare_positions")
    def _arguments(self, rows: np.ndarray, input_ids: Tensor, positions: Tensor, starts: Tensor) -> dict[str, Tensor]:
        if self._rope:  # After the prompt all axes are alike, but an image has taken fewer positions than tokens.
            shifted = positions.numpy() + self._rope.prefill_delta.numpy()[rows].repeat(np.diff(starts.numpy()))
            positions = self._positions[:, : len(shifted)]
            positions.numpy()[:] = shifted
        return super()._arguments(rows, input_ids, positions, starts)

    def take_new_weights(self) -> None:
        self.copy.make(self._target)
