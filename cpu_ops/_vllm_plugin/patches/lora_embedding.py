"""Gives each token the embedding of its own LoRA adapter, in models on the Transformers back end."""

from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target

PATCH = Patch(
    reason="That back end passes the tokens as [1, tokens]. The layer counts them along the first dimension, and so "
    "gives the whole batch the adapter of its first token.",
    way_out="The layer flattens its input.",
    targets=[
        Target(
            "vllm.lora.layers.vocab_parallel_embedding:VocabParallelEmbeddingWithLoRA.forward",
            "self, x",
            lambda stock: lambda self, x: stock(self, x.flatten()).unflatten(0, x.shape),
        )
    ],
)
