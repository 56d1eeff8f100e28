"""Refuses VLLM_BATCH_INVARIANT=1 where we could not obey it. Otherwise our kernels obey it with no change."""

from typing import TYPE_CHECKING

from cpu_ops import _providers

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def refuse_if_asked(cause: str) -> None:
    """Raises under the setting. `cause` is something that makes a row's bits depend on its batch."""
    from vllm import envs

    if envs.VLLM_BATCH_INVARIANT:
        raise ValueError(f"cpu-ops cannot obey VLLM_BATCH_INVARIANT=1 with {cause}")


def check_config(config: "VllmConfig") -> None:
    from vllm import envs

    if not envs.VLLM_BATCH_INVARIANT or not config.model_config:
        return
    if (provider := _providers.for_packing(config.model_config.dtype)) != _providers.NATIVE:
        refuse_if_asked(f"CPU_OPS_PROVIDER={provider}, whose results depend on the batch")
    # The sum of two ranks' values is the same in either order.
    if config.parallel_config.tensor_parallel_size > 2:
        refuse_if_asked("more than 2 tensor parallel ranks, whose sum is taken in an order that depends on the batch")
