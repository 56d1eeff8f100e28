"""Makes NIXL's handshake fail with a peer whose blocks have another layout than ours."""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin import connectors
from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target


def _with_our_layout(stock: Callable[..., str]) -> Callable[..., str]:
    def compute_nixl_compatibility_hash(vllm_config: Any, attn_backend_name: str, *args: Any, **kwargs: Any) -> str:
        return stock(vllm_config, f"{attn_backend_name}, {connectors.block_layout(vllm_config)}", *args, **kwargs)

    return compute_nixl_compatibility_hash


PATCH = Patch(
    reason="Peers compare the names of their attention back ends, and ours must be CUSTOM whatever its ISA. They also "
    "convert between block sizes, by cutting blocks up as if those were in token order.",
    way_out="An attention back end can add to the compatibility hash.",
    targets=[
        Target(
            "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker:compute_nixl_compatibility_hash",
            "vllm_config, attn_backend_name, transfer_mode",
            _with_our_layout,
        )
    ],
)
