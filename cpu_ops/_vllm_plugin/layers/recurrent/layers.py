"""Subclasses of vLLM's recurrent layers that run on our ops. vLLM's classes still build and load the weights.

Importing this module makes vLLM build them in place of its own.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import OlmoHybridGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.short_conv import ShortConv

from cpu_ops._ops.recurrent import RecurrentBatch, causal_conv, gated_delta_rule, mamba2, save_drafts
from cpu_ops._vllm_plugin import dtype_of, follows
from cpu_ops._vllm_plugin.layers.recurrent.state import Backend, Recurrent
from cpu_ops._vllm_plugin.refusal import not_served


class _OnOurOps(MambaBase):
    """What all the layers share: a state, and a causal convolution."""

    conv1d: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM holds it as a linear layer, which we must not quantise.
        self.convolution()._cpu_skip_gemm_dispatch = True
        config = get_current_vllm_config()
        self.cpu_ops = Recurrent(self.get_state_shape(), self.get_state_dtype(), bool(config.speculative_config))
        if config.speculative_config:  # Only the rows that a step has used take memory.
            rows, dtype = config.scheduler_config.max_num_batched_tokens, dtype_of(config.model_config)
            widths = [len(self.convolution().weight), *self.other_input_widths()]
            self.cpu_ops.saved = [torch.empty(rows, width, dtype=dtype) for width in widths]
        if (activation := getattr(self, "activation", "silu")) not in ("silu", "swish"):
            raise not_served(f"recurrent layers with the activation {activation}")

    def convolution(self) -> Any:
        return self.conv1d

    def weights_per_head(self) -> list[Tensor]:
        return []

    def other_input_widths(self) -> list[int]:
        """Those of the inputs of `recur` after the convolution's."""
        return []

    def recur(self, batch: RecurrentBatch, *inputs: Tensor) -> Tensor:
        """All of the layer that has a state."""
        raise NotImplementedError

    def step(self, *inputs: Tensor) -> Tensor:
        ours = self.cpu_ops
        for saved, x in zip(ours.saved, inputs, strict=False):
            save_drafts(saved, x, ours.batch)
        return self.recur(ours.batch, *inputs)

    def convolve(self, batch: RecurrentBatch, x: Tensor, *, silu: bool) -> Tensor:
        ours = self.cpu_ops
        return causal_conv(x, ours.conv_weight, self.convolution().bias, ours.pages[0], batch, silu=silu)

    def get_attn_backend(self) -> type[Backend]:
        return Backend

    def get_cache_checkpoint_alignment(self) -> None:
        """We save no state from the middle of a step. vLLM then ends a prompt's chunks where it wants one saved."""

    def get_prefill_chunk_alignment(self) -> int:
        """Our results do not depend on where a prompt is cut."""
        return 1


@ShortConv.register_oot
class ShortConvLayer(_OnOurOps, ShortConv):
    """LFM2's gated convolution."""

    def convolution(self) -> Any:
        return self.conv

    def recur(self, batch: RecurrentBatch, *inputs: Tensor) -> Tensor:
        return self.convolve(batch, *inputs, silu=False)

    @follows("vllm.model_executor.layers.mamba.short_conv:ShortConv.forward_native")
    def forward(self, hidden_states: Tensor, output: Tensor) -> None:
        input_gate, output_gate, x = self.in_proj(hidden_states)[0].chunk(3, -1)
        output.copy_(self.out_proj(output_gate * self.step(input_gate * x))[0])


@MambaMixer2.register_oot
class Mamba2Layer(_OnOurOps, MambaMixer2):
    def weights_per_head(self) -> list[Tensor]:
        return [x.data.float() for x in (self.dt_bias, self.A, self.D)]

    def other_input_widths(self) -> list[int]:
        return [self.tped_dt_size]

    def recur(self, batch: RecurrentBatch, *inputs: Tensor) -> Tensor:
        (mixed, time), group_width = inputs, self.groups_ssm_state_size // self.tp_size
        widths = [self.tped_intermediate_size, group_width, group_width]
        value, key, query = self.convolve(batch, mixed, silu=True).split(widths, -1)
        query, key = (x.unflatten(-1, (-1, self.ssm_state_size)) for x in (query, key))
        value = value.unflatten(-1, (-1, self.head_dim))
        time_bias, decay_rate, skip = self.cpu_ops.per_head
        return mamba2(query, key, value, time, time_bias, decay_rate, skip, self.cpu_ops.pages[1], batch)

    @follows(
        "vllm.model_executor.layers.mamba.mamba_mixer2:MambaMixer2._project_in",
        "vllm.model_executor.layers.mamba.mamba_mixer2:MambaMixer2.conv_ssm_forward",
    )
    def forward(self, hidden_states: Tensor, mup_vector: Tensor | None = None) -> Tensor:
        # `projected` also starts with the gate, unless the projection's parts differ in format and so are split.
        gate, projected = self._project_in(hidden_states)
        if mup_vector is not None:
            projected = (projected * mup_vector).to(projected.dtype)
            gate = projected[:, : self.tped_intermediate_size]
        sizes = [self.tped_conv_size, self.tped_dt_size]
        out = self.step(*projected[:, -sum(sizes) :].split(sizes, -1))
        return self.out_proj(self.norm(out.flatten(1), gate))[0]


@QwenGatedDeltaNetAttention.register_oot
class GatedDeltaLayer(_OnOurOps, QwenGatedDeltaNetAttention):
    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        # With this setting beta goes up to 2. vLLM's constructor refuses it on a CPU, so it gets a copy without it.
        has_wide_beta, config = getattr(config, "linear_allow_neg_eigval", False), copy.copy(config)
        config.linear_allow_neg_eigval = False
        super().__init__(config, *args, **kwargs)
        self.beta_scale = 2.0 if has_wide_beta else 1.0

    def weights_per_head(self) -> list[Tensor]:
        return [self.dt_bias.data.float(), -self.A_log.data.float().exp()]

    def other_input_widths(self) -> list[int]:
        return [len(self.dt_bias)] * 2

    def recur(self, batch: RecurrentBatch, *inputs: Tensor) -> Tensor:
        (mixed, time, beta), ours = inputs, self.cpu_ops
        widths = [x // self.tp_size for x in (self.key_dim, self.key_dim, self.value_dim)]
        query, key, value = self.convolve(batch, mixed, silu=True).split(widths, -1)
        query, key = (x.unflatten(-1, (-1, self.head_k_dim)) for x in (query, key))
        value = value.unflatten(-1, (-1, self.head_v_dim))
        time_bias, decay_rate = ours.per_head
        return gated_delta_rule(
            query, key, value, time, time_bias, decay_rate, beta, ours.pages[1], batch, self.beta_scale
        )

    @follows("vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention.forward_cpu")
    def forward(self, hidden_states: Tensor) -> Tensor:
        projected, gates = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        key_width, value_width = self.key_dim // self.tp_size, self.value_dim // self.tp_size
        if self.gqa_interleaved_layout:  # Qwen3-Next keeps all that belongs to one key head together.
            *parts, output_gate, beta, time = self.fix_query_key_value_ordering(projected, gates)
            mixed = torch.cat([x.flatten(1) for x in parts], -1)
        else:
            mixed, output_gate = projected.split([2 * key_width + value_width, value_width], -1)
            beta, time = gates.chunk(2, -1)
        out = self.step(mixed, time, beta)
        return self._output_projection(out, output_gate.reshape(out.shape))


@OlmoHybridGatedDeltaNetAttention.register_oot
class OlmoGatedDeltaLayer(GatedDeltaLayer, OlmoHybridGatedDeltaNetAttention):
    """It differs only in how its weights are built."""
