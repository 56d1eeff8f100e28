"""The arguments of `cpu_ops::_linear`, the op behind every linear layer."""

import dataclasses
from typing import Any, Generic, TypeVar

# The value of `out_features` that says that `weight` is an ordinary [N, K] tensor, and not a packed buffer.
PLAIN = -1

# An op takes an activation as its index in this tuple.
ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")

_Operand = TypeVar("_Operand")


@dataclasses.dataclass
class LinearArgs(Generic[_Operand]):
    """One call, with the names, order and defaults of the op's schema.

    Operands are tensors in the fake and in the providers, and graph nodes in the compiler's passes. The op computes

        a = rms_norm(x, norm, norm_eps) + norm_bias if norm is given, else x; with norm_centers, that is a LayerNorm
        y = activation(a @ weight.T + bias)
        y = y * (a @ up.T + up_bias) if gated
        y * out_scale + residual

    A gated call without `up` takes the first half of `weight` and `bias` as the gate, and the second half as `up`.
    """

    x: _Operand
    weight: _Operand
    # N of a packed weight. The buffer's header has it too, but a fake cannot read that.
    out_features: Any = PLAIN
    bias: _Operand | None = None
    activation: int = 0
    gated: bool = False
    out_scale: float = 1.0
    residual: _Operand | None = None
    up: _Operand | None = None
    up_bias: _Operand | None = None
    norm: _Operand | None = None
    norm_eps: float = 0.0
    # These replace `out_scale` and `norm_eps` when the value is known only at run time. They are float64 scalars,
    # which is how Dynamo passes a Python float under dynamic=True.
    late_scale: _Operand | None = None
    late_eps: _Operand | None = None
    norm_centers: bool = False
    norm_bias: _Operand | None = None
    # Only the compiler reads this. Two weights can be the gate and `up` of one call if their keys are equal.
    fusion_key: int = 0

    def positional(self) -> list[Any]:
        """The arguments to call the op with. Trailing defaults are left out, to keep graphs readable."""
        values = [getattr(self, field.name) for field in _FIELDS]
        while len(values) > _REQUIRED and values[-1] == _FIELDS[len(values) - 1].default:
            values.pop()
        return values


_FIELDS = dataclasses.fields(LinearArgs)
_REQUIRED = 3  # The schema has no default for x, weight or out_features.
