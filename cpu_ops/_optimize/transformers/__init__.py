"""`optimize` for the models of Transformers. Only this package imports it."""

from typing import Any

from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from cpu_ops._optimize.regions import Compiler, find_regions
from cpu_ops._optimize.transformers import conv1d
from cpu_ops._optimize.transformers.block import Block
from cpu_ops._optimize.transformers.model import Model

__all__ = ["conv1d", "optimize"]


def optimize(model: Any) -> None:
    # The blocks of a packed batch have their dynamic sizes marked. In any other, we cannot tell which those are.
    compilers: dict[type, tuple[Compiler, Compiler]] = {}
    for block in find_regions(model, GradientCheckpointingLayer):
        kind = type(block)
        Block(block, *compilers.setdefault(kind, (Compiler(kind, dynamic=True), Compiler(kind))))
    # Users and `generate` also call the inner models, such as an encoder.
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            Model(module)
