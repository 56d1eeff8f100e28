"""Makes NIXL's handshake fail with a peer whose blocks have another layout. Apply it with what describes the layout.

Peers compare the names of their attention back ends, and ours must be CUSTOM whatever its ISA. They also convert
between block sizes, by cutting blocks up as if those were in token order.
Way out: an attention back end can add to the compatibility hash.
"""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _with_our_layout(stock: Callable[..., str], layout_of: Callable[[Any], str]) -> Callable[..., str]:
    def compute_nixl_compatibility_hash(vllm_config: Any, attn_backend_name: str, *args: Any, **kwargs: Any) -> str:
        return stock(vllm_config, f"{attn_backend_name}, {layout_of(vllm_config)}", *args, **kwargs)

    return compute_nixl_compatibility_hash


_WORKER = "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker"

PATCH = Patch({f"{_WORKER}:compute_nixl_compatibility_hash": _with_our_layout})
