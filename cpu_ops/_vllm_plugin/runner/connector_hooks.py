"""Makes the calls of a KV connector for each layer, which vLLM makes from inside its own attention op."""

from typing import Any

from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context

from cpu_ops._vllm_plugin import Wrapper, follows
from cpu_ops._vllm_plugin.layers.attention.backend import attention_modules


class ConnectorHooks(Wrapper):
    """Our attention is part of the compiled graph, so all loads are awaited before the model, and all saves follow."""

    def __init__(self, connector: Any, config: VllmConfig) -> None:
        super().__init__(connector)
        self._modules = attention_modules(config)
        self._metadata: dict[str, Any] = {}

    @follows("vllm.v1.worker.cpu.kv_connector:ActiveKVConnector.pre_forward")
    def pre_forward(self, *args: Any, **kwargs: Any) -> None:
        self.wrapped.pre_forward(*args, **kwargs)
        metadata: Any = get_forward_context().attn_metadata
        is_real_step = metadata and self.kv_connector.has_connector_metadata()
        self._metadata = {name: metadata[name] for name in self._modules} if is_real_step else {}
        for name in self._metadata:
            self.kv_connector.wait_for_layer_load(name)

    @follows("vllm.model_executor.layers.attention.kv_transfer_utils:maybe_transfer_kv_layer")
    def finish_forward(self) -> None:
        for name, metadata in self._metadata.items():
            self.kv_connector.save_kv_layer(name, self._modules[name].kv_cache, metadata)
        self.wrapped.finish_forward()
