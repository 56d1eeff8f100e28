"""Inductor passes and lowerings that put a model's linear layers and attention on cpu-ops.

`torch.compile(model, backend="cpu_ops")` uses them with no import. `enable()` gives them to the default back end.
"""

from inductor_lowerings._backend import disable, enable

__all__ = ["disable", "enable"]
