"""Every change that we make to vLLM where it has no class to subclass and no hook to register with.

Each module named here defines one `PATCH`, with its reason and its way out. tests/vllm_plugin/patches checks each
against the installed vLLM, so run that first on a new version.
"""

import importlib

from cpu_ops._vllm_plugin.patches.mechanism import Patch

# vLLM's call of `register` applies these, and they stay for the life of the process.
IN_EVERY_PROCESS = (
    "gguf_model",  # A GGUF file can be the model.
    "model_inspection",  # A first start does not import vLLM once more, in a subprocess.
    "runner_features",  # Our runner has features that the one it extends has not.
)

# The worker applies these as it starts, and they too stay.
IN_EVERY_WORKER = (
    "batch_invariance",  # VLLM_BATCH_INVARIANT=1 keeps layers on our kernels.
    "encoder_attention",  # Image and audio encoders use our attention.
    "float4_kernels",  # MXFP4 and NVFP4 layers use our kernel.
    "fp8_scales",  # Merged FP8 layers keep the scale of each part.
    "latent_attention",  # Latent attention runs on our ops.
    "linear_kernel_order",  # Our quantised kernels come before vLLM's.
    "logprobs",  # Logprobs do not depend on the batch.
    "lora_embedding",  # Each token gets the embedding of its own adapter.
    "quantized_embedding",  # A quantised embedding needs no Triton.
    "router_bias",  # A MoE router obeys its bias.
    "ungated_experts",  # Experts may have no gate.
)

# The worker applies these only for a model of the named type, since each imports that model's code. They stay.
FOR_MODEL_TYPE = {
    "colpali": "colpali_bias",  # The last projection has its bias.
    "gemma3n_text": "gemma3n_text",  # A text-only Gemma 3n has its embeddings for each layer.
    "laguna": "laguna_router_bias",  # The routers' biases are loaded.
    "longcat_flash": "zero_experts",  # Experts without weights need no Triton.
    "phimoe": "phimoe_head_bias",  # The LM head's bias is added.
}

# The code that needs one of these applies it, most often for the length of a `with` block.
SCOPED = (
    "available_memory",  # A KV cache that fits is not refused.
    "kv_cache_allocation",  # The KV cache is on huge pages, which are not touched until they are used.
    "moe_kernel_search",  # A MoE method can be built although vLLM has no kernel for it.
    "moe_method",  # We choose the method of each MoE layer.
    "nixl_handshake",  # A peer with another block layout is refused.
    "saved_graph",  # A graph that an earlier start compiled can be loaded.
    "saved_transformers_graph",  # The graph of a model on the Transformers back end is saved too.
    "skip_stock_packing",  # vLLM does not pack the layers that we are about to pack.
    "zen_platform",  # vLLM's zentorch kernels accept a layer under our platform.
)


def load(name: str) -> Patch:
    """Imports a patch only when it is needed, since some of them import layers that themselves use patches."""
    return importlib.import_module(f"{__name__}.{name}").PATCH


def apply(names: tuple[str, ...]) -> None:
    for name in names:
        load(name).apply()
