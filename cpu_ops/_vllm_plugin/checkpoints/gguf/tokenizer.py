"""Builds a tokenizer that gives llama.cpp's ids, and checks that the engine's tokenizer is the file's."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from cpu_ops._vllm_plugin.checkpoints.gguf.keys import Keys
from cpu_ops._vllm_plugin.checkpoints.gguf.splits import SPLITS
from cpu_ops._vllm_plugin.checkpoints.gguf.vocabulary import CONTROL, NORMAL, UNKNOWN, USER_DEFINED, Vocabulary

_SPACE = "\u2581"  # SentencePiece's.
_LONGEST_PIECE = 1024  # Every cut of a piece is tried. Real ones are far shorter.
_SAMPLES = 256
_PROBE = " It's 1234567 o'clock,\r\n\n  camelCase  caf\u00e9 cafe\u0301 \u4f60\u597d \U0001f600\t(x+=1); "
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Expected(NamedTuple):
    """What the engine's tokenizer must do."""

    words: dict[str, int]  # Some plain words, which every kind of tokenizer spells alike.
    text: str = ""
    ids: list[int] | None = None  # For `text`, if the tokenizer is the file's own.


def prepare(vocabulary: Vocabulary, metadata: dict[str, Any], folder: Path | None) -> Expected:
    """Saves the file's tokenizer in `folder`, unless that is None."""
    ids = _as_word_pieces(vocabulary) if vocabulary.kind == "bert" else vocabulary.ids
    words = [(x, i) for x, i in ids.items() if vocabulary.types[i] == NORMAL and x.isascii() and x.isalpha()]
    samples = dict(words[:: len(words) // _SAMPLES + 1])
    if folder is None:
        return Expected(samples)

    tokenizer, adds_bos = build(vocabulary, metadata)
    config: dict[str, Any] = {"tokenizer_class": "TokenizersBackend", "clean_up_tokenization_spaces": False}
    for name, role in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        # Transformers makes a special token of each that is named. Chat templates need the first two.
        if (i := vocabulary.named(role)) is not None and (name == role or vocabulary.types[i] in (UNKNOWN, CONTROL)):
            config[f"{name}_token"] = vocabulary.tokens[i]
    config |= _chat_templates(Keys(metadata, "tokenizer"), config["bos_token"] if adds_bos else None)
    folder.mkdir()
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    # vLLM wants a model beside a tokenizer. For some types, such as qwen2, Transformers would replace our class.
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "transformers_version": "5.0.0"}))
    specials = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
    text = _PROBE.join(["", *specials[:_SAMPLES], ""])
    return Expected(samples, text, tokenizer.encode(text).ids)


def check(tokenizer: Any, expected: Expected) -> None:
    """Takes the tokenizer that vLLM has loaded, which may be of another class than we saved, or from --tokenizer."""
    ids = tokenizer.get_vocab()
    for word, in_file in expected.words.items():
        if ids.get(word) != in_file:
            raise ValueError(f"its token {in_file} is {word!r}, so the tokenizer is that of another model")
    if expected.ids is not None and tokenizer.encode(expected.text) != expected.ids:
        raise ValueError(f"vLLM's {type(tokenizer).__name__} splits text otherwise than the file's tokenizer does")


def build(vocabulary: Vocabulary, metadata: dict[str, Any]) -> tuple[Tokenizer, bool]:
    """Returns the tokenizer, and whether it starts a text with BOS."""
    keys = vocabulary.keys
    split = keys.text("pre", "default")
    if vocabulary.kind == "llama":
        tokenizer, adds_bos = _sentencepiece(vocabulary), keys.flag("add_bos_token", True)
    elif vocabulary.kind == "gemma4":
        tokenizer, adds_bos = _merging_whole_lines(vocabulary), True
    elif vocabulary.kind == "bert":
        tokenizer, adds_bos = _word_piece(vocabulary), True
    elif vocabulary.kind == "gpt2" and split in SPLITS:
        tokenizer, adds_bos = _byte_level(vocabulary, split), keys.flag("add_bos_token", SPLITS[split].adds_bos)
    else:
        kind = f"{vocabulary.kind[:40]}, {split[:40]}"
        raise ValueError(f"its tokenizer is of an unknown kind ({kind}); name the original with --tokenizer")
    tokenizer.add_tokens(_special_tokens(vocabulary, Keys(metadata, "general").text("name", "").lower()))

    before = ["bos"] * adds_bos
    after = ["seperator"] if vocabulary.kind == "bert" else ["eos"] * keys.flag("add_eos_token", False)  # Sic.
    around = []
    for role in (*before, *after):
        if (i := vocabulary.named(role)) is None:
            raise ValueError(f"it has no tokenizer.ggml.{role}_token_id")
        around.append({"id": role, "ids": [i], "tokens": [vocabulary.tokens[i]]})
    one = [*before, "$A", *after]
    tokenizer.post_processor = processors.TemplateProcessing(one, [*one, "$B", *after], around)
    return tokenizer, adds_bos


def _special_tokens(vocabulary: Vocabulary, model_name: str) -> list[AddedToken]:
    """Most of Phi-3's swallow the spaces after them. Only the model's name tells."""
    is_phi3, keep_spaces = "phi-3" in model_name or "phi3" in model_name, ("<unk>", "<s>", "<|endoftext|>")
    return [
        AddedToken(token, normalized=False, special=kind != USER_DEFINED, rstrip=is_phi3 and token not in keep_spaces)
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=False)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]


def _sentencepiece(vocabulary: Vocabulary) -> Tokenizer:
    """It has no list of merges. Two neighbours merge if they make a token, and that of highest score goes first."""
    keys, tokens, ids = vocabulary.keys, vocabulary.tokens, vocabulary.ids
    if not tokens or max(map(len, tokens)) > _LONGEST_PIECE:
        raise ValueError(f"tokenizer.ggml.tokens must hold tokens, of at most {_LONGEST_PIECE:,} characters")
    scores = keys.array("scores", [float, int], [0] * len(tokens), at_least=len(tokens))
    if any(map(math.isnan, scores)):
        raise ValueError("tokenizer.ggml.scores has a NaN")
    cuts = ((x[:i], x[i:], score) for x, score in zip(tokens, scores, strict=False) for i in range(1, len(x)))
    # Of equal scores the leftmost pair merges first. In a run of spaces, that is the one with the longest left part.
    ranked = sorted((x for x in cuts if x[0] in ids and x[1] in ids), key=lambda x: (-x[2], -len(x[0])))
    merges = [(left, right) for left, right, _ in ranked]
    return _on_characters(vocabulary, merges, has_prefix=keys.flag("add_space_prefix", True))


def _merging_whole_lines(vocabulary: Vocabulary) -> Tokenizer:
    """Gemma 4's, which is SentencePiece's with a list of merges."""
    tokenizer = _on_characters(vocabulary, _merges(vocabulary), has_prefix=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return tokenizer


def _unknown_token(vocabulary: Vocabulary) -> str | None:
    unknown = vocabulary.named("unknown")
    return None if unknown is None else vocabulary.tokens[unknown]


def _on_characters(vocabulary: Vocabulary, merges: list[tuple[str, str]], *, has_prefix: bool) -> Tokenizer:
    """With `has_prefix`, a space goes before each stretch of text between special tokens."""
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=_unknown_token(vocabulary), byte_fallback=True))
    to_pieces = [*[normalizers.Prepend(_SPACE)] * has_prefix, normalizers.Replace(" ", _SPACE)]
    to_text = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.normalizer = normalizers.Sequence(to_pieces)
    tokenizer.decoder = decoders.Sequence([*to_text, *[decoders.Strip(" ", left=1)] * has_prefix])
    return tokenizer


def _as_word_pieces(vocabulary: Vocabulary) -> dict[str, int]:
    """A file marks the pieces that start a word, and WordPiece marks those that go on with one."""

    def spelling(token: str, kind: int) -> str:
        return token if kind != NORMAL else token[1:] if token.startswith(_SPACE) else f"##{token}"

    return {spelling(token, vocabulary.types[i]): i for token, i in vocabulary.ids.items()}


def _word_piece(vocabulary: Vocabulary) -> Tokenizer:
    keys, ids, unknown = vocabulary.keys, _as_word_pieces(vocabulary), _unknown_token(vocabulary)
    if unknown not in ids:
        raise ValueError("it has no tokenizer.ggml.unknown_token_id that names a special token")
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    lowercase = keys.flag("normalizer.lowercase", True)
    strip_accents = keys.flag("normalizer.strip_accents", lowercase)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


def _merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    keys, ids = vocabulary.keys, vocabulary.ids
    merges = []
    for merge in dict.fromkeys(keys.array("merges", [str], at_least=1)):
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if cut < 0 or left + right not in ids:
            raise ValueError(f"tokenizer.ggml.merges has {merge[:80]!r}, which makes no token")
        if left in ids and right in ids:  # Otherwise no text leads to it.
            merges.append((left, right))
    return merges


def _byte_level(vocabulary: Vocabulary, split: str) -> Tokenizer:
    vocabulary.keys.refuse_unless({"metaspace.prepend_scheme": "never"})
    merges, takes_whole_words = _merges(vocabulary), SPLITS[split].takes_whole_words
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, ignore_merges=takes_whole_words))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[split].patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
    return tokenizer


def _chat_templates(keys: Keys, bos: str | None) -> dict[str, Any]:
    """llama.cpp starts a chat with `bos`, as it does any text. vLLM leaves that to the template."""
    for_tools, default = keys.text("chat_template.tool_use", ""), keys.text("chat_template", "")
    if default in ("", "chatml"):
        default = for_tools or (default and _CHATML)
    templates = []
    for name, source in (("default", default), ("tool_use", for_tools)):
        if "{" in source:  # Otherwise it only names a template, and vLLM asks for --chat-template.
            lacks_bos = bos and bos not in source and "bos_token" not in source
            templates.append({"name": name, "template": "{{ bos_token }}" + source if lacks_bos else source})
    return {"chat_template": templates if len(templates) > 1 else templates[0]["template"]} if templates else {}
