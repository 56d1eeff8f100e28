"""Saves a small model in the form that vLLM reads, with a tokenizer and any image processor."""

import json

import tokenizers
import transformers
from safetensors.torch import load_file, save_file

from tests.sweep import quirks
from tests.sweep.small_models import VOCABULARY


def _tokenizer(kind):
    words = ["a", "<s>", "</s>", "<image>", "<pad>", "Yes", "No", *(f"w{i}" for i in range(7, VOCABULARY))]
    if kind.startswith("inkling"):
        from vllm.renderers.inkling_encoding import SPECIAL_TOKEN_SPELLINGS

        words[-len(SPECIAL_TOKEN_SPELLINGS) :] = [spellings[0] for spellings in SPECIAL_TOKEN_SPELLINGS.values()]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<pad>")
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), extra_special_tokens={"image_token": "<image>"}, **special
    )


def save(model, architecture, folder):
    kind = model.config.model_type
    model.save_pretrained(folder)
    _tokenizer(kind).save_pretrained(folder)
    if kind in quirks.NEED_IMAGE_PROCESSORS:
        size = model.config.vision_config.image_size
        sizes = {"size": {"height": size, "width": size}}
        getattr(transformers, quirks.NEED_IMAGE_PROCESSORS[kind])(**sizes).save_pretrained(folder)

    config = json.loads((folder / "config.json").read_text())
    config |= quirks.FOR_VLLM.get(kind, {}) | {"architectures": [architecture]}
    (folder / "config.json").write_text(json.dumps(config))
    for old, new in quirks.RENAMES.get(kind, {}).items():
        tensors = load_file(folder / "model.safetensors")
        save_file({name.replace(old, new, 1): x.clone() for name, x in tensors.items()}, folder / "model.safetensors")
