"""KV connectors, which move the KV cache between servers.

The order of the elements in one of our blocks depends on the ISA and the block size. So a connector must move whole
blocks, and only between servers that agree on both.
"""

from pathlib import Path

from vllm.config import KVTransferConfig, VllmConfig

import cpu_ops
from cpu_ops._vllm_plugin.patches import nixl_handshake
from cpu_ops._vllm_plugin.refusal import Refusal

NIXL = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
MOVE_WHOLE_BLOCKS = ("ExampleConnector", *NIXL)


def each_of(config: VllmConfig) -> list[KVTransferConfig]:
    """The configuration of each connector, with a MultiConnector taken apart."""

    def leaves(transfer: KVTransferConfig) -> list[KVTransferConfig]:
        if transfer.kv_connector != "MultiConnector":
            return [transfer]
        parts = transfer.get_from_extra_config("connectors", [])
        return [leaf for part in parts for leaf in leaves(KVTransferConfig(**part))]

    transfer = config.kv_transfer_config
    return leaves(transfer) if transfer and transfer.kv_connector else []


def block_layout(config: VllmConfig) -> str:
    return f"{cpu_ops.active_isa()} kernels, blocks of {config.cache_config.block_size}"


def guard_against_other_layouts(config: VllmConfig) -> None:
    """Called in each worker once the block size is known, and before its connectors are built."""
    for transfer in each_of(config):
        if transfer.kv_connector in NIXL:
            nixl_handshake.PATCH.apply(block_layout)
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
            raise Refusal(
                f"cpu-ops cannot share {folder}: its blocks are for {theirs}, but this server has {layout}. "
                "Give all servers the same CPU_OPS_ISA, --block-size and dtypes, or use another folder"
            ) from None
