"""Loads the bias with which Laguna's routers choose their experts.

The checkpoint names it as a part of the experts, whose loader drops it. vLLM then refuses the checkpoint.
Way out: LagunaModel maps the name to that of the router's parameter.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from cpu_ops._vllm_plugin.patches.mechanism import Patch

_BIAS = "e_score_correction_bias"
_Weights = Iterable[tuple[str, Tensor]]


def _with_biases(stock: Callable[..., set[str]]) -> Callable[..., set[str]]:
    def load_weights(self: Any, weights: _Weights) -> set[str]:
        loaded = set()

        def others() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if name.endswith(f".experts.{_BIAS}"):
                    loaded.add(parameter := f"{name.removesuffix(_BIAS)}router.{_BIAS}")
                    self.get_parameter(parameter).data.copy_(tensor)
                else:
                    yield name, tensor

        return stock(self, others()) | loaded

    return load_weights


PATCH = Patch({"vllm.model_executor.models.laguna:LagunaModel.load_weights": _with_biases})
