"""Serves the methods of vLLM's worker that read or write a model's parameters, which we empty as we pack them.

For the length of such a call, float weights are unpacked into their parameters, so they are in memory twice. Quantised
weights cannot be put back into their checkpoint's layout, so the call is refused before it has read or written any.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from cpu_ops._vllm_plugin import allocator, gguf
from cpu_ops._vllm_plugin.quantization import methods

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_VllmWorker: Any = object  # Tells mypy that the mixin's base classes supply the members that it uses.


def _is_quantized_by_us(config: "VllmConfig") -> bool:
    return config.load_config.load_format == gguf.LOAD_FORMAT or config.model_config.quantization in methods.AT_LOAD


def check_config(config: "VllmConfig") -> None:
    model = config.model_config
    # For logits in another dtype, vLLM reads the head's weight itself.
    if model and _is_quantized_by_us(config) and model.runner_type == "generate" and model.head_dtype != model.dtype:
        raise ValueError(f"cpu-ops does not serve a head_dtype of {model.head_dtype} for GGUF, cpu_int8 or cpu_int4")
    if config.weight_transfer_config:
        raise ValueError(
            "cpu-ops does not serve --weight-transfer-config, which writes to weights that it has packed; "
            "call reload_weights instead"
        )


def _packed_layers(model: nn.Module) -> dict[str, Any]:
    # `vars` keeps a LoRA wrapper from matching, since that forwards every attribute to the layer that it wraps.
    packed = {name: x for name, x in model.named_modules() if {"cpu_ops_weight", "cpu_ops_down"} & vars(x).keys()}
    # A plain module that shares a weight with one of vLLM's layers is marked too, but has no method and is not packed.
    return {name: x for name, x in packed.items() if hasattr(x, "quant_method")}


def _refresh_derived_weights(model: nn.Module) -> None:
    """Recurrent layers and latent attention run on copies of their parameters."""
    layer: Any
    for layer in model.modules():
        if "cpu_ops_state" in vars(layer):
            layer.cpu_ops_prepare()
        elif "query_to_latent" in vars(layer):
            layer.impl.pack_weights(layer)


@contextlib.contextmanager
def unpacked(model: nn.Module, action: str, *, repack: bool = False) -> Iterator[None]:
    """Fills the parameters of packed layers. With `repack`, what they hold at the end becomes the layers' weights."""
    layers = _packed_layers(model)
    for name, layer in layers.items():
        if not hasattr(layer.quant_method, "can_unpack") or not layer.quant_method.can_unpack(layer):
            raise ValueError(
                f"cpu-ops does not serve {action} for this model: {name} is quantised or packed by zentorch, so its "
                "weight cannot be unpacked. Use the original checkpoint, which reload_weights can also load."
            )
    empty = [(x, x.data) for layer in layers.values() for x in layer.parameters(recurse=False) if x.numel() == 0]
    try:
        for layer in layers.values():
            layer.quant_method.unpack(layer)
        yield
        for layer in layers.values() if repack else ():
            layer.quant_method.process_weights_after_loading(layer)
        if repack:
            _refresh_derived_weights(model)
    finally:
        for parameter, data in empty:
            parameter.data = data
        allocator.release_free_memory()


class WorkerOverrides(_VllmWorker):
    def save_sharded_state(self, *args: Any, **kwargs: Any) -> None:
        with unpacked(self.get_model(), "save_sharded_state"):
            super().save_sharded_state(*args, **kwargs)

    def save_tensorized_model(self, *args: Any, **kwargs: Any) -> None:
        with unpacked(self.get_model(), "save_tensorized_model"):
            super().save_tensorized_model(*args, **kwargs)

    def compute_weight_checksums(self) -> dict[str, str]:
        with unpacked(self.get_model(), "compute_weight_checksums"):
            return super().compute_weight_checksums()

    def reset_weights(self) -> None:
        with unpacked(self.get_model(), "reset_weights", repack=True):
            super().reset_weights()

    def reload_weights(
        self,
        weights_iterator: Iterable[tuple[str, Tensor]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        """By default vLLM makes new parameters for one layer at a time. Its two other ways write to the old ones."""
        from vllm import envs

        if _is_quantized_by_us(self.vllm_config):
            raise ValueError("cpu-ops does not serve reload_weights for GGUF, cpu_int8 or cpu_int4; start a new engine")
        with contextlib.ExitStack() as stack:
            if not is_checkpoint_format or envs.VLLM_RELOAD_MODE == "direct":
                action = "VLLM_RELOAD_MODE=direct" if is_checkpoint_format else "is_checkpoint_format=False"
                stack.enter_context(unpacked(self.get_model(), f"reload_weights with {action}", repack=True))
                stack.enter_context(torch.no_grad())  # vLLM also copies into parameters that require gradients.
            super().reload_weights(weights_iterator, weights_path, is_checkpoint_format)
