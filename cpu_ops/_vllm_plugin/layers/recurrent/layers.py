"""Subclasses of vLLM's recurrent layers that run on our ops. vLLM's classes still build and load the weights."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor import custom_op
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import OlmoHybridGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.short_conv import ShortConv

from cpu_ops._ops.recurrent import causal_conv, gated_delta_rule, mamba2
from cpu_ops._vllm_plugin.recurrent.state import Backend, LayerState

_VllmLayer: Any = object  # Tells mypy that the mixin's base classes supply the members that it uses.


class _OnOurOps(_VllmLayer):
    """What all the layers share: a state, and a causal convolution."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.convolution()._cpu_skip_gemm_dispatch = True  # vLLM holds it as a linear layer, and would pack it.
        self.cpu_ops_state = LayerState(self.get_state_shape(), self.get_state_dtype())
        if (activation := getattr(self, "activation", "silu")) not in ("silu", "swish"):
            raise ValueError(f"cpu-ops does not serve recurrent layers with the activation {activation}")

    def convolution(self) -> Any:
        return self.conv1d

    def cpu_ops_prepare(self) -> None:
        """Brings the weights into the form that the ops take. It is called whenever they have been loaded."""
        self.conv_weight = self.convolution().weight.data[:, 0].t().contiguous()

    def convolve(self, x: Tensor, *, silu: bool) -> Tensor:
        state = self.cpu_ops_state
        return causal_conv(x, self.conv_weight, self.convolution().bias, state.pages[0], state.batch, silu=silu)

    def get_attn_backend(self) -> type[Backend]:
        return Backend

    def get_cache_checkpoint_alignment(self) -> None:
        """We save no state from the middle of a step. vLLM then ends a prompt's chunks where it wants one saved."""


class ShortConvLayer(_OnOurOps, ShortConv):
    """LFM2's gated convolution."""

    def convolution(self) -> Any:
        return self.conv

    def forward(self, hidden_states: Tensor, output: Tensor) -> None:
        input_gate, output_gate, x = self.in_proj(hidden_states)[0].chunk(3, -1)
        output.copy_(self.out_proj(output_gate * self.convolve(input_gate * x, silu=False))[0])


class Mamba2Layer(_OnOurOps, MambaMixer2):
    def cpu_ops_prepare(self) -> None:
        super().cpu_ops_prepare()
        self.per_head = tuple(x.data.float() for x in (self.dt_bias, self.A, self.D))

    def forward(self, hidden_states: Tensor, mup_vector: Tensor | None = None) -> Tensor:
        projected = self.in_proj(hidden_states)[0]
        if mup_vector is not None:
            projected = (projected * mup_vector).to(projected.dtype)
        inner, group_width = self.tped_intermediate_size, self.groups_ssm_state_size // self.tp_size
        gate, mixed, time = projected.split([inner, self.tped_conv_size, self.tped_dt_size], -1)
        value, key, query = self.convolve(mixed, silu=True).split([inner, group_width, group_width], -1)
        query, key = (x.unflatten(-1, (-1, self.ssm_state_size)) for x in (query, key))
        state = self.cpu_ops_state
        value = value.unflatten(-1, (-1, self.head_dim))
        out = mamba2(query, key, value, time, *self.per_head, state.pages[1], state.batch)  # type: ignore[call-arg]
        return self.out_proj(self.norm(out.flatten(1), gate))[0]


class GatedDeltaLayer(_OnOurOps, QwenGatedDeltaNetAttention):
    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        # With this setting beta goes up to 2. vLLM's constructor refuses it on a CPU, so it gets a copy without it.
        has_wide_beta, config = getattr(config, "linear_allow_neg_eigval", False), copy.copy(config)
        config.linear_allow_neg_eigval = False
        super().__init__(config, *args, **kwargs)
        self.beta_scale = 2.0 if has_wide_beta else 1.0

    def cpu_ops_prepare(self) -> None:
        super().cpu_ops_prepare()
        self.time_bias, self.decay_rate = self.dt_bias.data.float(), -self.A_log.data.float().exp()

    def forward(self, hidden_states: Tensor) -> Tensor:
        projected, gates = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        key_width, value_width = self.key_dim // self.tp_size, self.value_dim // self.tp_size
        if self.gqa_interleaved_layout:  # Qwen3-Next keeps all that belongs to one key head together.
            *parts, output_gate, beta, time = self.fix_query_key_value_ordering(projected, gates)
            mixed = torch.cat([x.flatten(1) for x in parts], -1)
        else:
            mixed, output_gate = projected.split([2 * key_width + value_width, value_width], -1)
            beta, time = gates.chunk(2, -1)
        query, key, value = self.convolve(mixed, silu=True).split([key_width, key_width, value_width], -1)
        query, key = (x.unflatten(-1, (-1, self.head_k_dim)) for x in (query, key))
        state = self.cpu_ops_state
        value = value.unflatten(-1, (-1, self.head_v_dim))
        out = gated_delta_rule(
            query, key, value, time, self.time_bias, self.decay_rate, beta, state.pages[1], state.batch, self.beta_scale
        )
        return self.out_proj(self.norm(out, output_gate.reshape(out.shape)).flatten(1))[0]


class OlmoGatedDeltaLayer(GatedDeltaLayer, OlmoHybridGatedDeltaNetAttention):
    """It differs only in how its weights are built."""


@contextlib.contextmanager
def registered() -> Iterator[None]:
    """Makes vLLM build our layers in place of its own. It is undone, since a later engine may need vLLM's."""
    ours = {
        ShortConv: ShortConvLayer,
        MambaMixer2: Mamba2Layer,
        QwenGatedDeltaNetAttention: GatedDeltaLayer,
        OlmoHybridGatedDeltaNetAttention: OlmoGatedDeltaLayer,
    }
    for stock, layer in ours.items():
        stock.register_oot(layer)
    try:
        yield
    finally:
        for stock in ours:
            del custom_op.op_registry_oot[stock.__name__]
