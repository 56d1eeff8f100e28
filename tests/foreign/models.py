"""The models that are served under emulation. They have few layers, since tracing takes most of the time."""

from dataclasses import dataclass, field
from pathlib import Path

import tokenizers
import torch
import transformers

from tests.vllm_plugin.checkpoints.gguf import files
from tests.vllm_plugin.checkpoints.test_at_load import round_weights
from tests.vllm_plugin.checkpoints.test_checkpoints import EXPERTS, write_dense
from tests.vllm_plugin.layers import test_hybrids
from tests.vllm_plugin.test_models import build


@dataclass(frozen=True)
class Model:
    """`reference` is the same model in Transformers, in float32. `ops` are the lines of our ops in its graph.

    `options` are for the engine, and `folder` may be a GGUF file.
    """

    folder: Path
    reference: torch.nn.Module
    dtype: str
    tolerance: float
    ops: list[str] | None
    options: dict = field(default_factory=dict)


def _write_tokenizer(folder):
    """A token for each character up to 255. The one numbered 2 ends a reply, as in the model's configuration."""
    characters = tokenizers.models.BPE({chr(i): i for i in range(256)}, merges=[])
    tokenizer = tokenizers.Tokenizer(characters)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=chr(2)).save_pretrained(folder)


def dense(folder):
    """Llama, which vLLM runs through its Transformers back end."""
    model = build("llama", num_hidden_layers=1).bfloat16()
    model.save_pretrained(folder)
    _write_tokenizer(folder)
    ops = [
        "linear + norm (packed 192)",
        "paged_attention",
        "linear + residual (packed 96)",
        "linear + norm + silu + gate (packed 272)",
        "linear + residual (packed 96)",
    ]
    return Model(folder, model.float(), "bfloat16", 0.06, ops)


def w4a16(folder):
    """Granite, in compressed-tensors' format, with groups of 128 and zero points."""
    ops = [
        "linear + norm (packed 512)",
        "paged_attention",
        "linear + residual (packed 256)",
        "linear + norm + silu + gate (packed 768)",
        "linear + residual (packed 256)",
    ]
    return Model(folder, write_dense(*EXPERTS["W4A16"], folder, layers=1), "float16", 0.03, ops)


def moe(folder):
    """Qwen2-MoE, which has a shared expert too. In float32, rounding does not change which experts are chosen."""
    model = build("qwen2_moe", num_hidden_layers=1)
    model.save_pretrained(folder)
    ops = [
        "linear + norm + bias (packed 192)",
        "paged_attention",
        "linear + residual (packed 96)",
        "linear (packed 1)",  # This and the next two are the shared expert.
        "linear + silu + gate (packed 112)",
        "linear (packed 96)",
        "linear (packed 5)",  # The router.
        "_route",
        "_moe",
    ]
    return Model(folder, model, "float32", 2e-4, ops)


def gguf(folder):
    """Llama, in a file that mixes five types. Its activations are rounded to int8."""
    model, path = files.convert("llama", folder, num_hidden_layers=1)
    files.rewrite(path, folder / "mixed.gguf")
    files.round_like_file(model)
    return Model(folder / "mixed.gguf", model, "float32", 0.15, None)


def int4_with_drafts(folder):
    """Granite, quantised at load. It drafts wherever a request's last token has stood before."""
    model = build("granite", num_hidden_layers=1)
    model.save_pretrained(folder)
    round_weights(model, "int4")
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    return Model(folder, model, "float32", 0.15, None, {"quantization": "cpu_int4", "speculative_config": drafts})


def hybrid(folder):
    """Granite 4, with a layer of Mamba2 and one of attention."""
    model = test_hybrids.build("granitemoehybrid")
    model.save_pretrained(folder)
    return Model(folder, model, "float32", 1e-3, None)


WRITERS = {writer.__name__: writer for writer in (dense, w4a16, moe, gguf, int4_with_drafts, hybrid)}
