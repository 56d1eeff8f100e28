"""What the platform has decided. It reaches the workers inside vLLM's configuration, as `additional_config`."""

from typing import TYPE_CHECKING, Any, TypedDict, cast

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Decisions(TypedDict):
    local_replicas: int  # vLLM later tells each data-parallel rank of a dense model that it is alone.
    # What rules out each of these features, if anything does.
    against_replay: str | None
    against_bursts: str | None
    against_speculation: str | None
    against_self_copy: str | None


def graph_keys(config: "VllmConfig") -> dict[str, Any]:
    """Whatever is put here is also part of the key under which vLLM saves a compiled graph."""
    return cast(dict[str, Any], config.additional_config)


def of(config: "VllmConfig") -> Decisions:
    return graph_keys(config)["cpu_ops"]
