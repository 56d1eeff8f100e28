"""How each byte-level tokenizer cuts text into words before it merges. A file gives only the name of its rule."""

from typing import NamedTuple


class Split(NamedTuple):
    patterns: list[str]  # Each in turn cuts every piece at the ends of its matches.
    takes_whole_words: bool = False  # A word that is a token stays one, even if no merges would make it.
    adds_bos: bool = False  # Unless the file says otherwise.


_LEAD = r"[^\r\n\p{L}\p{N}]?"  # One character that joins the word after it: usually a space.
_ENDING = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_EASTERN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_CASED_WORD = r"\s?[\p{Lu}\p{Ll}\p{Lt}]+"
_DEEPSEEK_MARKS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES


def _by_word(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDING}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    """A capital after a small letter starts a new word. To llama.cpp, a letter outside ASCII is of both cases."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": Split([_GPT2]),
    "starcoder refact smollm command-r codeshell exaone minerva-7b mellum2": Split([_DIGIT, _GPT2]),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": Split(
        [_by_word(_THREE_DIGITS)], takes_whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Split([_by_word(_THREE_DIGITS)]),
    "glm4 glm5": Split([_by_word(_THREE_DIGITS)], takes_whole_words=True),
    "deepseek-v3 hunyuan-dense": Split([_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_WORDS]),
    "deepseek-llm": Split([r"[\r\n]", _CASED_WORD, _DEEPSEEK_MARKS, r"\s+\z", _EASTERN, r"\p{N}+"]),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan": Split([_by_word(_DIGIT)]),
    "qwen35": Split([_by_word(_DIGIT, letters=r"\p{L}\p{M}")]),
    "tekken pixtral": Split([_by_case(_DIGIT)], takes_whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Split([_by_case(_THREE_DIGITS, ending=f"(?:{_ENDING})?")]),
    "falcon": Split([r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"]),
    "deepseek-coder": Split([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT]),
}

# By the value of tokenizer.ggml.pre.
SPLITS = {name: split for names, split in _FAMILIES.items() for name in names.split()}
