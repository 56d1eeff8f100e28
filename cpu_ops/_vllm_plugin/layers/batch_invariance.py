"""Knows what makes a row's bits depend on its batch. VLLM_BATCH_INVARIANT=1 refuses that, and speculation avoids it."""

from typing import TYPE_CHECKING

from cpu_ops import _providers

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_borrowed_layers: list[str] = []


def _refuse_if_asked(cause: str) -> None:
    from vllm import envs

    if envs.VLLM_BATCH_INVARIANT:
        raise ValueError(f"cpu-ops cannot obey VLLM_BATCH_INVARIANT=1 with {cause}")


def broken_by_config(config: "VllmConfig") -> str | None:
    if (provider := _providers.for_packing(config.model_config.dtype)) != _providers.NATIVE:
        return f"CPU_OPS_PROVIDER={provider}, whose results depend on the batch"
    # Across machines gloo adds the ranks up. The sum of two values is the same in either order.
    parallel = config.parallel_config
    spans_machines = parallel.tensor_parallel_size > parallel.local_world_size or parallel.use_ray
    if parallel.tensor_parallel_size > 2 and spans_machines:
        return "more than 2 tensor parallel ranks across machines, where the order of a sum depends on the batch"
    return None


def check_config(config: "VllmConfig") -> None:
    if config.model_config and (cause := broken_by_config(config)):
        _refuse_if_asked(cause)


def start_loading() -> None:
    _borrowed_layers.clear()


def note_borrowed_layer(description: str) -> None:
    """Called for each layer of the model that is being loaded which will run on the kernels of vLLM's CPU build."""
    _refuse_if_asked(description)
    _borrowed_layers.append(description)


def broken_by_layer() -> str | None:
    return next(iter(_borrowed_layers), None)
