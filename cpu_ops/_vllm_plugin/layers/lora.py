"""Runs LoRA adapters on our op, so that a model with adapters is compiled and replayed like any other."""

from typing import Any

import torch
from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from cpu_ops._ops.lora import add_lora


class PunicaWrapper(PunicaWrapperCPU):
    """vLLM's LoRA layers call this. Their adapters are stacked as [adapters, 1, rows, columns], and already scaled.

    The graph is traced once. So it takes the whole buffers of indices, which vLLM refills for each step, and nothing in
    it depends on which adapters a batch has.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._token_lora_indices.fill_(-1)
        self._sampler_indices.fill_(-1)
        self._embeddings_indices.zero_()

    @property
    def token_lora_indices(self) -> Tensor:
        return self._token_lora_indices if torch.compiler.is_compiling() else super().token_lora_indices

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: tuple[Tensor, ...],
        lora_b_stacked: tuple[Tensor, ...],
        scale: float,
        output_slices: tuple[int, ...],
        **kwargs: Any,
    ) -> None:
        """A merged layer, such as QKV, has a pair of matrices for each slice of its columns."""
        column = 0
        for a, b, width in zip(lora_a_stacked, lora_b_stacked, output_slices, strict=True):
            _add(y, x, a, b, scale, self._token_lora_indices, column)
            column += width

    def add_lora_embedding(self, y: Tensor, x: Tensor, lora_b_stacked: Tensor, *args: Any, **kwargs: Any) -> None:
        _add(y, x, None, lora_b_stacked, 1, self._token_lora_indices)

    def add_lora_logits(
        self, y: Tensor, x: Tensor, lora_a_stacked: Tensor, lora_b_stacked: Tensor, scale: float, **kwargs: Any
    ) -> None:
        _add(y, x, lora_a_stacked, lora_b_stacked[:, :, : y.shape[1]], scale, self._sampler_indices)


class ExpertAdapters:
    """The adapters of a layer of experts. vLLM's `layer` holds them, as [adapters, experts, rows, columns].

    To our op, each expert of each adapter is an adapter, and each pair of a token and an expert is a token.
    """

    def __init__(self, layer: Any) -> None:
        def flat(stacks: tuple[Tensor, ...]) -> list[Tensor]:
            return [x.flatten(0, 1)[:, None] for x in stacks]

        self._of_tokens, self._is_on_experts = layer.punica_wrapper._token_lora_indices, layer.adapter_enabled
        self._experts = layer.local_num_experts
        self._gate_up = list(zip(flat(layer.w13_lora_a_stacked), flat(layer.w13_lora_b_stacked), strict=True))
        [self._down_a], [self._down_b] = flat(layer.w2_lora_a_stacked), flat(layer.w2_lora_b_stacked)
        # gpt-oss interleaves gate and up rows.
        self._is_interleaved = (
            len(self._gate_up) == 1 and layer.base_layer.routed_experts.activation.value == "swigluoai"
        )

    def choose(self, ids: Tensor) -> Tensor:
        """The adapter for each element of `ids`, or -1."""
        adapters = self._of_tokens[: ids.shape[0], None]
        applies = (self._is_on_experts[adapters] > 0) & (ids >= 0)  # Its last element, for the adapter -1, is 0.
        return torch.where(applies, adapters * self._experts + ids, -1).flatten()

    def add_to_gate_up(self, y: Tensor, x: Tensor, chosen: Tensor) -> None:
        pairs = self._gate_up
        if self._is_interleaved:
            pairs = [(a, b[:, :, half::2]) for a, b in pairs for half in (0, 1)]
        for i, (a, b) in enumerate(pairs):
            _add(y, x, a, b, 1, chosen, i * b.shape[2])

    def add_to_down(self, y: Tensor, x: Tensor, chosen: Tensor) -> None:
        _add(y, x, self._down_a, self._down_b, 1, chosen)


def _add(y: Tensor, x: Tensor, a: Tensor | None, b: Tensor, scale: float, adapters: Tensor, column: int = 0) -> None:
    # The conversions do nothing, unless --lora-dtype or a float32 head gives the tensors different dtypes.
    x = (x if scale == 1 else x * scale).flatten(0, -2).to(y.dtype)
    add_lora(y, x, None if a is None else a[:, 0].to(y.dtype), b[:, 0].to(y.dtype), adapters, column)
