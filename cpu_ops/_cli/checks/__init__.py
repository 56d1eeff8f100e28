"""The checks of `cpu-ops check`, which cover every kernel that serving uses.

A check takes a dtype and yields errors, each divided by its tolerance, so a correct kernel yields nothing above 1.
Sizes are ragged on purpose, to reach the edges of every microkernel.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from cpu_ops._cli.checks import all_reduce, attention, latent, linear, lora, moe, recurrent, sampling
from cpu_ops._runtime.library import FLOAT_DTYPES


class Check(NamedTuple):
    errors: Callable[[torch.dtype], Iterator[float]]
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES


# These run on the native kernels, once for each ISA.
NATIVE_CHECKS = {
    "linear": Check(linear.float_weights),
    "linear, compressed": Check(linear.compressed_weights, (torch.bfloat16,)),
    "linear, quantised": Check(linear.quantized_weights),
    "linear, GGUF": Check(linear.gguf_weights),
    "linear, own types": Check(linear.own_types),
    "linear, fused norm": Check(linear.fused_norm),
    "linear, separate up": Check(linear.separate_up),
    "LayerNorm": Check(linear.layer_norm),
    "embedding": Check(linear.embedding),
    "moe": Check(moe.moe_layers),
    "router": Check(moe.router),
    "LoRA": Check(lora.adapters),
    "write_kv_cache": Check(attention.kv_cache_writes),
    "rotary embedding": Check(attention.rotary_writes),
    "paged_attention": Check(attention.paged),
    "attention": Check(attention.dense),
    "latent attention": Check(latent.attention),
    "causal convolution": Check(recurrent.convolution),
    "Mamba2": Check(recurrent.mamba2),
    "gated delta rule": Check(recurrent.gated_delta_rule),
    "all-reduce": Check(all_reduce.two_ranks),
    "sampling": Check(sampling.draws),
    "top-k and top-p": Check(sampling.top_k_top_p, (torch.float32,)),
    "logit bias": Check(sampling.logit_bias, (torch.float32,)),
    "model runner": Check(sampling.model_runner, (torch.int32,)),
    "n-grams": Check(sampling.ngrams, (torch.int32,)),
}

# For each other provider, the ops that it takes over. They run once, if the user has chosen that provider.
PROVIDER_CHECKS = {
    "zentorch": {"linear": Check(linear.on_another_provider)},
    "triton": {
        "linear": Check(linear.on_another_provider),
        "paged_attention": Check(attention.paged_on_another_provider),
    },
}
