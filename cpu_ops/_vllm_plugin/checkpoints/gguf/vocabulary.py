"""A model's tokens, and the part that each plays. Many files leave some of that to be told from a token's spelling."""
# ruff: noqa: RUF001  # DeepSeek's tokens have wide bars.

from collections import Counter
from collections.abc import Iterable
from typing import Any

from cpu_ops._vllm_plugin.checkpoints.gguf.keys import Keys

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4

_END_SPELLINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>"),
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "</s>", "<eos>", "[EOS]", "[e~[", "<EOT>", "_<EOT>"),
    *("[EOT]", "<end_of_utterance>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
)
# The tokens for filling in the middle of code: the keys that name each, and its spellings if none does.
_INFILL = {
    "fim_pre prefix": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> "
    "<|prefix|>",
    "fim_suf suffix": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
    "fim_mid middle": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "bert": {"unknown": 100, "bos": 101, "seperator": 102}}
_NAMED_ENDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# The parts of a message in OpenAI's harmony format. A client must see them.
_HARMONY = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")


class Vocabulary:
    """The tokens of a model whose embedding has `rows` rows.

    Attributes:
        types: For each token. Text is first cut at those that are UNKNOWN, CONTROL or USER_DEFINED, and of those only
            the last show in an answer.
        ends: The ids that end an answer.
    """

    def __init__(self, metadata: dict[str, Any], rows: int) -> None:
        self.keys = keys = Keys(metadata, "tokenizer.ggml")
        self.kind = keys.text("model", "none")
        self.tokens = [token or f"[EMPTY_{i}]" for i, token in enumerate(keys.array("tokens", [str], []))]
        self.ids = {token: i for i, token in enumerate(self.tokens)}
        if len(self.ids) < len(self.tokens):
            raise ValueError(f"tokenizer.ggml.tokens has {Counter(self.tokens).most_common(1)[0][0][:80]!r} twice")
        if len(self.tokens) > rows:
            raise ValueError(f"tokenizer.ggml.tokens has {len(self.tokens):,} tokens, but the embedding only {rows:,}")
        self._count = len(self.tokens) or rows
        self.types = list(keys.array("token_type", [int], [NORMAL] * len(self.tokens), at_least=len(self.tokens)))
        keys.refuse_unless({"suppress_tokens": []})
        self.ends = self._find_ends()

    def named(self, role: str) -> int | None:
        """The id that the file gives for a role such as "bos". Two kinds of tokenizer have defaults."""
        defaults = _DEFAULT_IDS.get(self.kind, {})
        default = defaults.get(role) if self._count > max(defaults.values(), default=0) else None
        if self.keys.raw(f"{role}_token_id") in (-1, (1 << 32) - 1):  # Some converters write this for none.
            return default
        return self.keys.integer(f"{role}_token_id", default, least=0, most=self._count - 1)

    def _retype(self, spellings: Iterable[str], kind: int) -> list[int]:
        """Returns the ids of those spellings that are tokens."""
        found = [self.ids[token] for token in spellings if token in self.ids]
        for i in found:
            self.types[i] = kind
        return found

    def _find_ends(self) -> list[int]:
        ends = [self.named(role) for role in _NAMED_ENDS]
        for roles, spellings in _INFILL.items():
            if all(self.named(role) is None for role in roles.split()):
                found = self._retype(spellings.split(), CONTROL)
                ends += found if roles in _NAMED_ENDS else []
        ends += self._retype(_END_SPELLINGS, CONTROL)
        self._retype(_HARMONY, USER_DEFINED)

        # In harmony, <|end|> ends only one message of an answer. And beside the next two, </s> is a tag of HTML.
        has, others = self.ids.keys(), []
        if has & {"<|call|>", "<|calls|>"} and has & {"<|return|>", "<|flush|>"}:
            others += self._retype(["<|end|>"], USER_DEFINED)
        if has & {"<|tool_response>", '<rfl:parameter name="'}:
            others += self._retype(["</s>"], NORMAL)
        return [i for i in dict.fromkeys(ends) if i is not None and i not in others]
