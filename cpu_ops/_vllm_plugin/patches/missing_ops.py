"""Supplies the ops that vLLM expects to find in `torch.ops._C`, which its own (stock) CPU build would define."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cpu_ops._runtime.library import fake, ops
from cpu_ops._vllm_plugin.quantization.ops import static_scaled_fp8_quant

# vLLM's runner calls each of these as `_C.NAME_cpu`. We implement it in C++, as `cpu_ops::_NAME`.
RUNNER_OPS = (
    "apply_logit_bias",
    "combine_sampled_and_draft_tokens",
    "compute_slot_mapping",
    "gather_block_table",
    "get_prompt_logprobs_token_ids",
    "gumbel_sample",
    "post_update",
    "prepare_mrope_positions",
    "prepare_pos_seq_lens",
    "prepare_prefill_inputs",
)


def _gated(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: activation(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :]


def _gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


# Activation layers look these up in their constructors, even though they then run plain torch code. They look up the
# gated ones only on Power.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_new": _gelu_tanh,
    "gelu_fast": _gelu_tanh,
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "silu_and_mul": _gated(F.silu),
    "gelu_and_mul": _gated(F.gelu),
    "gelu_tanh_and_mul": _gated(_gelu_tanh),
}

_library = torch.library.Library("_C", "FRAGMENT")


def _define(name: str, signature: str, function: Callable[..., object]) -> None:
    if not hasattr(torch.ops._C, name):
        _library.define(name + signature)
        _library.impl(name, function, "CompositeExplicitAutograd")


def _with_out_argument(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], None]:
    def op(out: Tensor, x: Tensor) -> None:
        out.copy_(function(x))

    return op


def define_missing() -> None:
    for name in RUNNER_OPS:
        # Alias our op in the namespace. Defining a second op that calls it would add a trip through Python.
        if not hasattr(torch.ops._C, f"{name}_cpu"):
            setattr(torch.ops._C, f"{name}_cpu", getattr(ops, f"_{name}"))
    for name, function in _ACTIVATIONS.items():
        _define(name, "(Tensor(a!) out, Tensor input) -> ()", _with_out_argument(function))
    # vLLM's own top-k and top-p code calls these on ARM and Power.
    _define("cpu_topk_sampling", "(Tensor(a!) logits, Tensor k) -> ()", lambda x, k: ops._top_k_top_p(x, k, None))
    _define("cpu_topp_sampling", "(Tensor(a!) logits, Tensor p) -> ()", lambda x, p: ops._top_k_top_p(x, None, p))
    _define("cpu_topk_topp_sampling", "(Tensor(a!) logits, Tensor k, Tensor p) -> ()", ops._top_k_top_p.default)
    signature = "(Tensor(a!) out, Tensor input, Tensor scale, int[]? group_shape=None) -> ()"
    _define("static_scaled_fp8_quant", signature, static_scaled_fp8_quant)
    # vLLM's version binds all memory to one NUMA node. Ours does nothing, since our threads may span several nodes.
    _define("init_cpu_memory_env", "(SymInt[] node_ids) -> ()", lambda node_ids: None)


# Only the runner's ops that return a tensor need a fake. The others write to their arguments.
@fake("_gumbel_sample", returns_floats=False)
def _(logits: Tensor, *args: object) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


@fake("_get_prompt_logprobs_token_ids", returns_floats=False)
def _(num_tokens: int, query_start_loc: Tensor, *args: object) -> Tensor:
    return query_start_loc.new_empty(num_tokens, dtype=torch.int64)


@fake("_combine_sampled_and_draft_tokens", returns_floats=False)
def _(input_ids: Tensor, *args: Any) -> Tensor:
    *_, num_logits, _num_new_sampled_tokens = args
    return input_ids.new_empty(num_logits, dtype=torch.int64)
