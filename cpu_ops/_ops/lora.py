"""The op that adds LoRA adapters to the result of a linear layer."""

from typing import Any

from torch import Tensor

from cpu_ops._runtime.library import fake, ops


def add_lora(y: Tensor, x: Tensor, a: Tensor | None, b: Tensor, adapters: Tensor, first_column: int = 0) -> None:
    """Adds `x[t] @ a[i].T @ b[i].T` to row t of y, from `first_column` on, where i is `adapters[t]`.

    Args:
        y: [tokens, columns]
        x: [tokens, K], or [tokens, rank] if there is no `a`.
        a: [adapters, rank, K]
        b: [adapters, N, rank]
        adapters: At least one entry for each token. A token with -1 is left as it is.
    """
    ops._add_lora.default(y, x, a, b, adapters, first_column)


@fake("_add_lora", returns_floats=False)
def _(*args: Any) -> None:
    return None
