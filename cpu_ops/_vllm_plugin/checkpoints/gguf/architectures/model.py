"""What an architecture's function fills in: a configuration, and a source for each tensor."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from cpu_ops._vllm_plugin.checkpoints.gguf import tensors
from cpu_ops._vllm_plugin.checkpoints.gguf.header import StoredTensor
from cpu_ops._vllm_plugin.checkpoints.gguf.keys import Keys
from cpu_ops._vllm_plugin.checkpoints.gguf.sources import Rows, Source

# An NVFP4 checkpoint's scales for rounding the activations and the KV cache, which we keep more exactly.
_UNUSED_KINDS = ("input_scale", "k_scale", "v_scale")

# Keys that only some architectures obey, with the value at which each changes nothing.
_HARMLESS = {
    "nextn_predict_layers": 0,
    "classifier_free_guidance": False,
    "classifier.output_labels": [],
    "decision.labels": [],
    "attention.causal": True,
    "attention.temperature_scale": 0,
}


class Model:
    """A file's header, as its architecture reads it.

    Attributes:
        config: What config.json would hold, apart from the dtype and the special tokens.
        sources: By the name in Transformers. The experts have none, since the loader gives them to their layer itself.
        head_sources: The same for the MTP head, if the file has one.
        norm_offset: What the converter has added to the weights of the norms.
    """

    def __init__(self, name: str, metadata: dict[str, Any], stored: dict[str, StoredTensor]) -> None:
        self.name, self.stored = name, stored
        self.keys = keys = Keys(metadata, name)
        Keys(metadata, "prism.hadamard").refuse_unless({"version": None, "tied_output": False})
        self.layers, self.hidden = keys.integer("block_count", most=1024), keys.integer("embedding_length")
        self.experts = keys.integer("expert_count", 0, least=0, most=1024)
        self.vocabulary = self.tensor("token_embd.weight").shape[0]
        self.config: dict[str, Any] = {"vocab_size": self.vocabulary, "hidden_size": self.hidden}
        self.sources: dict[str, Source] = {}
        self.head_sources: dict[str, Source] = {}
        self.norm_offset, self.dtypes = 0, [torch.bfloat16, torch.float16]
        self._used: set[str] = set()
        self._skipped: set[str] = set()

    def is_a(self, model_type: str, model_class: str, **config: Any) -> None:
        self.config |= {"model_type": model_type, "architectures": [model_class], "num_hidden_layers": self.layers}
        self.config |= config

    def set_head_apart(self) -> bool:
        """Returns whether the file's last block is an MTP head. It then no longer counts among the layers."""
        count = self.keys.integer("nextn_predict_layers", 0, least=0, most=min(1, self.layers - 1))
        self.layers -= count
        return bool(count) and self.has(f"blk.{self.layers}.nextn.eh_proj.weight")

    def whole(self, prefix: str = "") -> "Scope":
        return Scope(self, "", prefix, self.sources)

    def each_layer(self, prefix: str = "model.layers") -> Iterator[tuple[int, "Scope"]]:
        return ((i, Scope(self, f"blk.{i}.", f"{prefix}.{i}.", self.sources)) for i in range(self.layers))

    def head(self, prefix: str) -> "Scope":
        return Scope(self, f"blk.{self.layers}.", prefix, self.head_sources)

    def has(self, name: str) -> bool:
        return name in self.stored

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.stored:
            raise ValueError(f"it has no tensor {name}")
        return self.stored[name]

    def use(self, name: str, *shape: int) -> str:
        """Checks a tensor, and notes that it is served."""
        tensor, stem = self.tensor(name), name.removesuffix(".weight")
        # To GGUF, leading axes of length 1 do not count. Its converter keeps them, and its quantiser drops them.
        if [1] * len(shape) + tensor.shape != [1] * len(tensor.shape) + list(shape):
            raise ValueError(f"{name} has the shape {tensor.shape}, but must have {list(shape)}")
        self.stored[name] = tensor._replace(shape=list(shape))
        self._used.add(name)
        self.skip(*(f"{stem}.{kind}" for kind in _UNUSED_KINDS))
        # NVFP4 keeps one factor for a matrix, or for each expert, outside its blocks.
        if tensor.type_name == "NVFP4" and self.has(f"{stem}.scale"):
            if (found := self.tensor(f"{stem}.scale").shape) != (wanted := list(shape[:-2]) or [1]):
                raise ValueError(f"{stem}.scale has the shape {found}, but must have {wanted}")
            if not self.tensor(f"{stem}.scale").floats().isfinite().all():
                raise ValueError(f"{stem}.scale is not finite")
            self.skip(f"{stem}.scale")
        return name

    def skip(self, *names: str) -> None:
        """Allows tensors that are no weights of the served model."""
        self._skipped.update(names)

    def finish(self) -> None:
        """Refuses whatever the architecture has not taken."""
        harmless = _HARMLESS | {"embedding_length_out": self.hidden}
        self.keys.refuse_unless({name: value for name, value in harmless.items() if name not in self.keys.asked})
        if "expert_group_count" not in self.keys.asked:
            self.keys.integer("expert_group_count", 0, least=0, most=1)
        if self.experts and not any("_exps." in name for name in self._used):
            raise self.keys.error("expert_count", "0")
        if unknown := self.stored.keys() - self._used - self._skipped:
            raise ValueError(f"it has a tensor {min(unknown)}, which cpu-ops does not know for {self.name}")

    def check_values(self) -> str:
        """Reads the tensors, and returns the dtype to serve them in."""
        used = [tensor for name, tensor in self.stored.items() if name in self._used]
        tensors.refuse_unwritten(used)
        sources = {part.tensor: x for x in (*self.sources.values(), *self.head_sources.values()) for part in x.parts}
        plain = Source([])
        rounded = [(x, sources.get(x.name, plain).added) for x in used if not sources.get(x.name, plain).is_float32]
        return str(tensors.narrowest_dtype(rounded, self.dtypes)).removeprefix("torch.")


class Scope:
    """Takes tensors whose names have one prefix in the file, and another in Transformers."""

    def __init__(self, model: Model, stored_prefix: str, prefix: str, sources: dict[str, Source]) -> None:
        self.model, self._stored_prefix, self._prefix, self._sources = model, stored_prefix, prefix, sources

    def within(self, module: str) -> "Scope":
        return Scope(self.model, self._stored_prefix, f"{self._prefix}{module}.", self._sources)

    def has(self, name: str) -> bool:
        return self.model.has(self._stored_prefix + name)

    def type_of(self, name: str) -> str:
        return self.model.tensor(self._stored_prefix + name).type_name

    def skip(self, *names: str) -> None:
        self.model.skip(*(self._stored_prefix + name for name in names))

    def rows(self, name: str, *shape: int) -> Rows:
        return Rows(self.model.use(self._stored_prefix + name, *shape))

    def put(self, name: str, *parts: Rows, **how: Any) -> None:
        self._sources[self._prefix + name] = Source(list(parts), **how)

    def floats(self, stored: str, name: str, *stored_shape: int, **how: Any) -> None:
        """A small tensor, which is flat in Transformers unless `shape` says otherwise."""
        how.setdefault("shape", [math.prod(stored_shape)])
        self.put(name, self.rows(stored, *stored_shape), **how)

    def linear(self, stem: str, module: str, n: int, k: int, *, bias: bool = False) -> None:
        self.put(f"{module}.weight", self.rows(f"{stem}.weight", n, k))
        if bias:
            self.floats(f"{stem}.bias", f"{module}.bias", n)

    def norm(self, stem: str, module: str, size: int = 0, *, bias: bool = False) -> None:
        size = size or self.model.hidden
        self.floats(f"{stem}.weight", f"{module}.weight", size, added=self.model.norm_offset)
        if bias:
            self.floats(f"{stem}.bias", f"{module}.bias", size)
