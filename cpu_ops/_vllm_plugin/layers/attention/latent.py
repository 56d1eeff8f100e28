"""Multi-head latent attention, in the form that never expands the cache.

A head's key and value are both linear maps of one latent vector for each token, and `kv_b_proj` holds those maps. So
the key's map is applied to the query instead, and the value's to the result. All heads then attend to the latent
itself. Prefill does the same, although expanding would take less arithmetic there, so that a token gets the same bits
in both.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from cpu_ops._ops.attention import BLOCK_MULTIPLE
from cpu_ops._ops.latent import latent_attention, per_head_linear
from cpu_ops._ops.moe import pack_experts
from cpu_ops._vllm_plugin import dtype_of
from cpu_ops._vllm_plugin.layers.attention import metadata
from cpu_ops._vllm_plugin.layers.base import OurLayer
from cpu_ops._vllm_plugin.refusal import Refusal, not_served


class LatentAttentionImpl(OurLayer):
    """The `impl` of one of vLLM's MLAAttention layers, which patches/latent_attention.py hands its work to.

    Like PagedAttentionImpl, it holds placeholders for `cache` and `step` while the model is traced.
    """

    kind = "attention"

    # vLLM's layer reads these.
    is_sparse = supports_quant_query_input = False
    dcp_world_size = 1

    # These tell the metadata builder that it is an ordinary causal layer.
    attn_type, layers_sharing_step, image_passes = "decoder", 1, ()

    def __init__(
        self,
        *,
        num_heads: int,
        scale: float,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        kv_sharing_target_layer_name: str | None,
        kv_cache_dtype: str,
        **unused: Any,
    ) -> None:
        if kv_sharing_target_layer_name:
            raise not_served("latent attention layers that share a cache")
        config = get_current_vllm_config()
        dtype = dtype_of(config.model_config)
        if kv_cache_dtype != "auto" and getattr(torch, kv_cache_dtype) != dtype:
            raise Refusal(f"--kv-cache-dtype is {kv_cache_dtype}, but cpu-ops takes the model's {dtype}")
        self.num_heads, self.scale = num_heads, float(scale)
        self.latent_size, self.rope_size = kv_lora_rank, qk_rope_head_dim
        self.key_size, self.value_size = qk_nope_head_dim, v_head_dim
        shape = 2, BLOCK_MULTIPLE, kv_lora_rank + qk_rope_head_dim
        self.cache = metadata.mark_dynamic(torch.zeros(shape, dtype=dtype), 0, 1)
        self.step = metadata.for_tracing(config, is_encoder=False)

    def bind(self, kv_cache: Tensor) -> None:
        self.cache = kv_cache[:, 0]

    def pack(self, module: Any) -> None:
        """A quantised projection is expanded to floats, since the key's half of it is needed transposed."""
        kv_b_proj = module.kv_b_proj
        if isinstance(kv_b_proj.quant_method, UnquantizedLinearMethod):
            weight = kv_b_proj.weight.data
        else:
            weight = kv_b_proj.quant_method.apply(kv_b_proj, torch.eye(self.latent_size, dtype=self.cache.dtype)).t()
        to_key, to_value = weight.unflatten(0, (self.num_heads, -1)).split([self.key_size, self.value_size], 1)
        self.query_to_latent, self.latent_to_value = pack_experts(to_key.transpose(1, 2)), pack_experts(to_value)

    def forward(self, query: Tensor, latent: Tensor, key_rope: Tensor) -> Tensor:
        """Takes the query [tokens, heads, key_size + rope_size]. Returns [tokens, heads * value_size]."""
        query, query_rope = query.split([self.key_size, self.rope_size], -1)
        query = torch.cat([per_head_linear(query, self.query_to_latent, self.latent_size), query_rope], -1)
        step, tokens = self.step, query.shape[0]
        batch = step.slot_mapping[:tokens], step.block_table, step.noted_starts(tokens), step.seq_lens
        key = torch.cat([latent, key_rope.flatten(1)], -1)
        out = latent_attention(query, key, self.cache, *batch, rope_size=self.rope_size, scale=self.scale)
        return per_head_linear(out, self.latent_to_value, self.value_size).flatten(1)
