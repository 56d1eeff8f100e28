"""Loads the bias of ColPali's last projection. vLLM builds the projection without one, and skips the checkpoint's.

Way out: ColPaliModel builds the projection with a bias.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _with_room_for_the_bias(stock: Callable[..., set[str]]) -> Callable[..., set[str]]:
    def load_weights(self: Any, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        weights, projection = list(weights), self.custom_text_proj
        if projection and any(self._is_proj_weight(name) and name.endswith(".bias") for name, _ in weights):
            projection.bias = torch.nn.Parameter(projection.weight.new_zeros(projection.out_features))
        return stock(self, weights)

    return load_weights


PATCH = Patch({"vllm.model_executor.models.colpali:ColPaliModel.load_weights": _with_room_for_the_bias})
