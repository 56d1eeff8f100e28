"""The recurrent layers of hybrid and state-space models. docs/internals/recurrent.md follows a token through them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def has_state(model: "ModelConfig") -> bool:
    # `has_inner_state` describes the model's class, and is also true of a Granite 4.0 that has only attention layers.
    return model.is_hybrid or (model.has_inner_state and model.is_attention_free)
