"""Hands each step's batch, and the KV cache, to the attention layers that share a block table."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata

import cpu_ops
from cpu_ops._vllm_plugin.layers.attention import images, metadata
from cpu_ops._vllm_plugin.layers.attention.impl import ENCODER_TYPES, PagedAttentionImpl
from cpu_ops._vllm_plugin.layers.attention.metadata import ReadRows, StepMetadata
from cpu_ops._vllm_plugin.refusal import not_served

_SCRATCH_BLOCK = 64  # Tokens in a block of an encoder's scratch cache.


class MetadataBuilder(AttentionMetadataBuilder[StepMetadata]):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self._impls: list[PagedAttentionImpl] = [layer.impl for layer in self._layers]
        self._scratch = self._first_cache = self._impls[0].cache
        self._image_passes = [image_pass for impl in self._impls for image_pass in impl.image_passes]
        self._all_rows = torch.arange(vllm_config.scheduler_config.max_num_batched_tokens)
        self.read_rows: Tensor | None = None  # The runner sets this for a step of which it reads only some rows.
        if self._impls[0].layers_sharing_step > len(self._impls):
            raise RuntimeError("vLLM gave equal attention layers different block tables, which cpu-ops did not expect")

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> StepMetadata:
        batch, first = common_attn_metadata, self._impls[0]
        if first.attn_type in ENCODER_TYPES:
            return self._build_for_encoder(batch)
        if first.attn_type == "decoder" and batch.causal is not True:
            raise not_served("a decoder whose attention is not causal")
        starts = batch.query_start_loc
        step = StepMetadata(batch.slot_mapping, batch.block_table_tensor, starts, batch.seq_lens, self._read(starts))
        # vLLM binds the caches after it has built this object, and may bind new ones later.
        if self._first_cache is not self._layers[0].kv_cache:
            self._first_cache = self._layers[0].kv_cache
            for layer in self._layers:
                layer.impl.bind(layer.kv_cache)
        for impl in self._impls:
            impl.step = step
        if self._image_passes:
            self._build_for_images(step, batch.mm_req_doc_ranges or {})
        return step

    def _read(self, starts: Tensor) -> ReadRows:
        rows, self.read_rows = self.read_rows, None
        if rows is None:
            return ReadRows(self._all_rows[: starts[-1]], starts)
        return ReadRows(rows, torch.searchsorted(rows, starts, out_int32=True))

    def _build_for_images(self, step: StepMetadata, ranges: dict[int, list[tuple[int, int]]]) -> None:
        """Describes each kind of pass once, for all of the layers that make it."""
        kinds = {(image_pass.skipped, image_pass.window) for image_pass in self._image_passes}
        steps = {kind: images.describe(step, ranges, *kind) for kind in kinds}
        for image_pass in self._image_passes:
            image_pass.step = steps[image_pass.skipped, image_pass.window]

    def _build_for_encoder(self, batch: CommonAttentionMetadata) -> StepMetadata:
        """vLLM keeps no KV cache for an encoder, so its layers use one scratch cache in turn."""
        step, blocks = metadata.for_encoder(batch.query_start_loc[: batch.num_reqs + 1], _SCRATCH_BLOCK)
        count, heads, block_size, width = self._scratch.shape
        if count < blocks or block_size != _SCRATCH_BLOCK:
            self._scratch = cpu_ops.allocate_kv_cache(
                2 * blocks, _SCRATCH_BLOCK, heads, width // 2, self._scratch.dtype
            )
        for impl in self._impls:
            impl.cache, impl.step = self._scratch, step
        return step
