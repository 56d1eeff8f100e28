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


def _add(y: Tensor, x: Tensor, a: Tensor | None, b: Tensor, scale: float, adapters: Tensor, column: int = 0) -> None:
    # The conversions do nothing, unless --lora-dtype or a float32 head gives the tensors different dtypes.
    x = (x if scale == 1 else x * scale).flatten(0, -2).to(y.dtype)
    add_lora(y, x, None if a is None else a[:, 0].to(y.dtype), b[:, 0].to(y.dtype), adapters, column)
