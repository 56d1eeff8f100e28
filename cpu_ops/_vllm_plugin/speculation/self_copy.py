"""The 4-bit copy of the served model.

It is only weights. Our ops read a weight's format from its bytes, so the target's own compiled code can run the copy,
if each op is handed the other weight. That needs no second model and no second compilation, and once such a pass has
been recorded, it costs nothing.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.models.interfaces import requires_raw_input_tokens

from cpu_ops._runtime.library import ops
from cpu_ops._vllm_plugin import allocator, follows
from cpu_ops._vllm_plugin.layers.base import parts_by_weight
from cpu_ops._vllm_plugin.speculation.draft_model import ModelDrafter
from cpu_ops._vllm_plugin.speculation.drafts import Target
from cpu_ops._weights.formats.blocks import BlockFormat, block_of
from cpu_ops._weights.packed_weight import PackedWeight

_TYPE = "ROT4"

# A lookup of embeddings reads next to nothing, so it keeps the target's weight.
_LOOKUPS = (ops._unpack_rows.default, ops._unpack_rows_out.default)


def bytes_of_weights_and_copy(model: nn.Module) -> tuple[int, int]:
    weights, (per_block, block_bytes) = parts_by_weight(model), block_of(_TYPE)
    return sum(x.nbytes for x in weights), sum(x.shape.numel() for x in weights) * block_bytes // per_block


class SelfCopy:
    """Stands in for the target in a draft pass."""

    def __init__(self, target: Any, takes_embeddings: bool) -> None:
        """A model that can take images was compiled for embeddings, and not for tokens."""
        self._target, self._takes_embeddings = target, takes_embeddings
        self._copies: dict[PackedWeight, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for copy in self._copies.values())

    def make(self) -> None:
        """Quantises the target's present weights."""
        self._copies.clear()
        for weight, parts in parts_by_weight(self._target).items():
            _, data = BlockFormat.quantize(weight.unpack(), _TYPE)
            self._copies[weight] = ops._spread_over_nodes(data, parts) if ops._numa_nodes() > 1 else data
        allocator.release_free_memory()

    def __call__(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        inputs: dict[str, Tensor | None] = {"input_ids": input_ids, "inputs_embeds": None}
        if self._takes_embeddings:
            inputs["inputs_embeds"] = self._target.embed_input_ids(input_ids)
            inputs["input_ids"] = input_ids if requires_raw_input_tokens(self._target) else None
        with _Substituting(self._copies):
            return self._target(**inputs, positions=positions, intermediate_tensors=None)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        with _Substituting(self._copies):
            return self._target.compute_logits(hidden_states)


class SelfDrafter(ModelDrafter):
    def __init__(self, target: Target) -> None:
        runner: Any = target.runner
        self.copy = SelfCopy(target.model, runner.uses_inputs_embeds)
        self.copy.make()
        super().__init__(target, self.copy, set(runner.compilation_config.static_forward_context))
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
        self.copy.make()


class _Substituting(TorchDispatchMode):
    def __init__(self, copies: dict[PackedWeight, Tensor]) -> None:
        super().__init__()
        self._by_address = {weight._data.data_ptr(): copy for weight, copy in copies.items()}

    def _substitute(self, argument: Any) -> Any:
        return self._by_address.get(argument.data_ptr(), argument) if isinstance(argument, Tensor) else argument

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "cpu_ops" or op in _LOOKUPS:
            return op(*args, **kwargs)
        return op(*map(self._substitute, args), **{name: self._substitute(x) for name, x in kwargs.items()})
