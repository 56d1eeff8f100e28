"""Which type each layer of a model gets when we quantise it. docs/quantization.md has their accuracy."""

# The values of `quantize`, and the type that each means for a weight by itself.
TYPES = {"int12": "INT12", "int8": "ROT8", "int4": "ROT4"}

# Errors in these layers cost a model most: the value projection, and the MLP's output.
_SENSITIVE = ("v_proj", "down_proj")

# A layer that has fewer inputs than this belongs to a small model, which loses much at 4 bits.
_NARROW = 1024


def check(function: str, quantize: object) -> None:
    if quantize not in (None, *TYPES):
        raise ValueError(f'cpu_ops.{function}: quantize is {quantize!r}, but must be None, "int12", "int8" or "int4"')


def type_of_layer(quantize: str, name: str, in_features: int) -> str:
    """`name` is the layer's own name in a Transformers model, such as "q_proj". An embedding counts as "lm_head"."""
    if quantize != "int4":
        return TYPES[quantize]
    if name == "lm_head":
        return "ROT6"
    return f"ROT{4 + (name in _SENSITIVE) + (in_features < _NARROW)}"
