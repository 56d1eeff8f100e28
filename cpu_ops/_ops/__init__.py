"""The public functions, each beside the fake of its op."""

# This op has no Python function that would import it, but exported programs need it to be registered.
from cpu_ops._ops import quantized_linear  # noqa: F401
