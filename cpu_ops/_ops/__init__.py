"""The public functions, each beside the fake of its op."""

# No public function imports these, but their ops need their fakes wherever a graph is traced or loaded.
from cpu_ops._ops import all_reduce, latent, lora, quantized_linear, recurrent  # noqa: F401
