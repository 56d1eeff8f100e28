"""KV connectors, which move the KV cache between servers.

The order of the elements in one of our blocks depends on the ISA and the block size. So a connector must move whole
blocks, and only between servers that agree on both.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import cpu_ops
from cpu_ops._vllm_plugin import stock_build

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_NIXL = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
_MOVE_WHOLE_BLOCKS = ("ExampleConnector", *_NIXL)


def _connectors(config: "VllmConfig") -> list[Any]:
    """The configuration of each connector, with a MultiConnector taken apart."""
    from vllm.config import KVTransferConfig

    def leaves(transfer: Any) -> list[Any]:
        if transfer.kv_connector != "MultiConnector":
            return [transfer]
        parts = transfer.get_from_extra_config("connectors", [])
        return [leaf for part in parts for leaf in leaves(KVTransferConfig(**part))]

    transfer = config.kv_transfer_config
    return leaves(transfer) if transfer and transfer.kv_connector else []


def _obstacle(transfer: Any, config: "VllmConfig") -> str | None:
    name = transfer.kv_connector
    if name not in _MOVE_WHOLE_BLOCKS or transfer.kv_connector_module_path:
        return f"the KV connector {name} (only {', '.join(_MOVE_WHOLE_BLOCKS)} are known to move whole blocks)"
    if config.model_config.is_hybrid or config.model_config.is_attention_free:
        return "a KV connector for recurrent layers"
    if transfer.enable_permute_local_kv:
        return "enable_permute_local_kv, which reorders the inside of a block,"
    if name in _NIXL and not transfer.get_from_extra_config("enforce_handshake_compat", True):
        return "enforce_handshake_compat=false, which lets in a peer with another block layout,"
    return None


def obstacle(config: "VllmConfig") -> str | None:
    """What keeps this configuration's connectors from working with our blocks."""
    return next(filter(None, (_obstacle(transfer, config) for transfer in _connectors(config))), None)


def check_config(config: "VllmConfig") -> None:
    if cause := obstacle(config):
        stock_build.require(cause)


def block_layout(config: "VllmConfig") -> str:
    return f"{cpu_ops.active_isa()} kernels, blocks of {config.cache_config.block_size}"


def guard_against_other_layouts(config: "VllmConfig") -> None:
    """Called in each worker once the block size is known, and before its connectors are built."""
    for transfer in _connectors(config):
        if transfer.kv_connector in _NIXL:
            from cpu_ops._vllm_plugin.patches import nixl_handshake

            nixl_handshake.PATCH.apply()
        else:
            dtypes = f"{config.model_config.dtype}, cache dtype {config.cache_config.cache_dtype}"
            folder = Path(transfer.get_from_extra_config("shared_storage_path", "/tmp"))
            _claim_folder(folder, f"{block_layout(config)}, {dtypes}")


def _claim_folder(folder: Path, layout: str) -> None:
    """The first server to use a folder leaves its layout there, as a symbolic link, since making one is atomic."""
    folder.mkdir(parents=True, exist_ok=True)
    link = folder / "cpu-ops-layout"
    try:
        link.symlink_to(layout)
    except FileExistsError:
        if (theirs := str(link.readlink())) != layout:
            raise ValueError(
                f"cpu-ops cannot share {folder}: its blocks are for {theirs}, but this server has {layout}. "
                "Give all servers the same CPU_OPS_ISA, --block-size and dtypes, or use another folder"
            ) from None


class LayerHooks:
    """Wraps the runner's connector, to make the calls for each layer that vLLM makes from inside its attention op.

    Our attention is part of the compiled graph, so all loads are awaited before the model, and all saves follow it.
    """

    def __init__(self, active: Any, layers: dict[str, Any]) -> None:
        self._active, self._layers = active, layers
        self._metadata: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._active, name)

    def pre_forward(self, *args: Any, **kwargs: Any) -> None:
        from vllm.forward_context import get_forward_context

        self._active.pre_forward(*args, **kwargs)
        connector, metadata = self._active.kv_connector, get_forward_context().attn_metadata
        is_real_step = metadata and connector.has_connector_metadata()
        self._metadata = {name: metadata[name] for name in self._layers} if is_real_step else {}
        for name in self._metadata:
            connector.wait_for_layer_load(name)

    def finish_forward(self) -> None:
        for name, metadata in self._metadata.items():
            self._active.kv_connector.save_kv_layer(name, self._layers[name].kv_cache, metadata)
        self._active.finish_forward()
