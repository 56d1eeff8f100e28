"""Gives a text-only Gemma 3n its embeddings for each layer.

Only vLLM's multimodal Gemma 3n looks them up. The text model runs without them, and gives wrong results.
Way out: Gemma3nForCausalLM looks them up too.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _with_embeddings(stock: Callable[..., Any]) -> Callable[..., Any]:
    def forward(
        self: Any,
        input_ids: Tensor | None,
        positions: Tensor,
        inputs_embeds: Tensor | None = None,
        per_layer_inputs: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        if per_layer_inputs is None and input_ids is not None:
            embeddings = self.get_per_layer_input_embeddings(input_ids)
            per_layer_inputs = embeddings.unflatten(-1, (self.config.num_hidden_layers, -1))
        return stock(self, input_ids, positions, inputs_embeds, per_layer_inputs, **kwargs)

    return forward


PATCH = Patch({"vllm.model_executor.models.gemma3n:Gemma3nSelfDecoder.forward": _with_embeddings})
