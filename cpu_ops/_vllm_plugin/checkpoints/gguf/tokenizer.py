"""Builds a GGUF model's tokenizer, with Transformers."""

from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

# A file names how its text is split before the merges. Transformers silently splits as GPT-2 does where it does not
# know the name, which is right for the first of these. The second split off each digit beforehand.
_LIKE_GPT2 = ("gpt-2", "phi-2", "mpt", "olmo", "granite-docling")
_DIGITS_FIRST = ("smollm", "refact", "starcoder", "command-r", "codeshell", "exaone", "minerva-7b")

# Many files name only one of the tokens that end a turn.
_END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")


def save(path: Path, metadata: dict[str, Any], folder: Path) -> None:
    """Raises ValueError, with the reason alone, for a tokenizer that would not split text as the model's does."""
    kind, split = metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre")
    if kind != "llama" and (kind != "gpt2" or split not in (*GGUF_PRE_TOKENIZER_SPLITS, *_LIKE_GPT2, *_DIGITS_FIRST)):
        raise ValueError(f"its tokenizer is of an unknown kind ({kind}, {split}); name the original with --tokenizer")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(path.parent, gguf_file=path.name)
    if split in _DIGITS_FIRST:
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        )
    tokenizer.save_pretrained(folder)


def end_token_ids(metadata: dict[str, Any]) -> list[int]:
    named = (metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    spelled = (i for i, token in enumerate(metadata.get("tokenizer.ggml.tokens", ())) if token in _END_TOKENS)
    return list(dict.fromkeys(i for i in (*named, *spelled) if i is not None))
