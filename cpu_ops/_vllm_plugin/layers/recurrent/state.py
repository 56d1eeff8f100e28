"""Hands the state pages, and each step's batch, to the recurrent layers.

As for attention (see attention/impl.py), a layer holds placeholders while the model is traced, and the metadata builder
swaps the real tensors in.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder, CommonAttentionMetadata

from cpu_ops._ops.recurrent import RecurrentBatch
from cpu_ops._vllm_plugin.layers.attention.metadata import mark_dynamic
from cpu_ops._vllm_plugin.layers.base import OurLayer


class Recurrent(OurLayer):
    """What a layer's ops take.

    Attributes:
        pages: The state of the convolution, and then that of the recurrence if there is one. Each is a matrix with a
            page in each row.
        per_head: The recurrence's weights, in float32.
        saved: With speculation, the step's drafts' rows of each input of `recur`.
    """

    kind = "recurrent"

    def __init__(self, shapes: Iterable[tuple[int, ...]], dtypes: Iterable[torch.dtype], speculates: bool) -> None:
        def dynamic(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return mark_dynamic(torch.zeros(shape, dtype=dtype), 0)

        self.pages = [dynamic(2, math.prod(shape), dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        self.batch = RecurrentBatch(pages=dynamic(2), query_start_loc=dynamic(3), seq_lens=dynamic(2))
        self.batch.drafts = dynamic(2) if speculates else None
        self.saved: list[Tensor] = []

    def pack(self, module: Any) -> None:
        self.conv_weight = module.convolution().weight.data[:, 0].t().contiguous()
        self.per_head: list[Tensor] = module.weights_per_head()


def states_of(modules: Iterable[Any]) -> list[Recurrent]:
    return [layer for module in modules if isinstance(layer := getattr(module, "cpu_ops", None), Recurrent)]


def snapshot(layers: Iterable[Any]) -> Callable[[], None]:
    """Copies the pages of the present batch. Returns a function that puts them back, so that the step can run again."""
    copies = [(x, state.batch.pages, x[state.batch.pages]) for state in states_of(layers) for x in state.pages]

    def restore() -> None:
        for pages, rows, copy in copies:
            pages[rows] = copy

    return restore


class MetadataBuilder(AttentionMetadataBuilder[RecurrentBatch]):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self._states = states_of(self._layers)
        self._first_cache: object = None
        # A recording reads the same memory at every step.
        self._pages, self._drafts = torch.zeros(2, vllm_config.scheduler_config.max_num_seqs, dtype=torch.int32)
        self.drafts: np.ndarray | None = None  # The runner sets this for a step in which some requests have any.

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> RecurrentBatch:
        step = common_attn_metadata
        table, lengths = step.block_table_tensor.numpy(), step.seq_lens.numpy()
        # With prefix caching, a request moves to a new page for each block of tokens. vLLM has copied its state there.
        moves = self.vllm_config.cache_config.enable_prefix_caching
        columns = (lengths - 1).clip(0) // self.kv_cache_spec.block_size if moves else 0
        pages = self._pages[: len(lengths)]
        pages.numpy()[:] = table[range(len(lengths)), columns]

        # vLLM binds the caches after it has built this object, and may bind new ones later.
        if self._first_cache is not self._layers[0].kv_cache:
            self._first_cache = self._layers[0].kv_cache
            for layer, state in zip(self._layers, self._states, strict=True):
                state.pages = [x.view(len(x), -1) for x in layer.kv_cache]
        batch = RecurrentBatch(pages, step.query_start_loc, step.seq_lens)
        if self.vllm_config.speculative_config:
            batch.drafts = self._drafts[: len(lengths)]
            batch.drafts.numpy()[:], self.drafts = 0 if self.drafts is None else self.drafts, None
        for state in self._states:
            state.batch = batch
        return batch

    def keep_drafts(self, rejected: np.ndarray) -> None:
        """Moves each request's state on, through those of the latest step's drafts that were accepted."""
        step = self._states[0].batch
        assert step.drafts is not None
        drafts = step.drafts.numpy()
        if not (drafts > rejected).any():
            return
        # The rejected ones lie between the others, so they run as drafts again. The last request's need not.
        requests = np.flatnonzero(drafts > rejected)[-1] + 1
        starts, rejected = np.concatenate([[0], drafts[:requests].cumsum()], dtype=np.int32), rejected[:requests].copy()
        starts[-1], rejected[-1] = starts[-1] - rejected[-1], 0
        batch = RecurrentBatch(
            step.pages[:requests], torch.tensor(starts), step.seq_lens[:requests], torch.tensor(rejected)
        )
        for layer, state in zip(self._layers, self._states, strict=True):
            layer.recur(batch, *(x[: starts[-1]] for x in state.saved))


class Backend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CPU_OPS_RECURRENT"

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
