"""The tokenizer that vLLM really loads for a file, on small vocabularies that are trained here."""
# ruff: noqa: RUF001  # DeepSeek's tokens have wide bars.

import json
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tokenizers

from cpu_ops._vllm_plugin.checkpoints.gguf import splits
from cpu_ops._vllm_plugin.checkpoints.gguf.vocabulary import CONTROL, NORMAL, USER_DEFINED, Vocabulary
from tests.vllm_plugin.checkpoints.gguf.files import SMOLLM2, SMOLLM2_VOCABULARY, convert, rewrite, set_keys
from tests.vllm_plugin.platform.test_platform_class import outcome
from tests.vllm_plugin.process import in_process

CHAT = [{"role": "user", "content": "hi"}]
TEMPLATE = "{% for m in messages %}<｜User｜>{{ m.content }}<|end|>{% endfor %}"
ADDED = {"<｜begin｜>": CONTROL, "<｜User｜>": CONTROL, "<|end|>": NORMAL, "<think>": USER_DEFINED, "Ġzyzzyva": NORMAL}
BOS, USER, END, THINK, WORD = range(400 - len(ADDED), 400)


def use(path, job, options):
    from vllm import EngineArgs
    from vllm.tokenizers import cached_tokenizer_from_config

    def run():
        model = EngineArgs(model=str(path), **options).create_engine_config().model_config
        tokenizer = cached_tokenizer_from_config(model)
        results = {"ends": model.try_get_generation_config()["eos_token_id"]}
        for name, argument in job.items():
            if name.startswith("chat"):
                results[name] = tokenizer.apply_chat_template(CHAT, **argument, return_dict=False)
            elif name == "decode":
                results[name] = tokenizer.decode(argument, skip_special_tokens=True)
            else:
                results[name] = [tokenizer.encode(text) for text in argument]
        return results

    return {"outcome": outcome(run)}


def through_vllm(path, options=None, **job):
    return in_process(use, path, job, options or {}).outcome


@pytest.fixture(scope="module")
def trained():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=BOS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([topics["types"], "1234 " * 500], trainer)
    return tokenizer


@pytest.fixture
def byte_level(llama, trained, tmp_path):
    def write(pre, more=None, edit=None):
        keys = {"model": "gpt2", "pre": pre, "bos_token_id": BOS, "eos_token_id": USER, "unknown_token_id": None}
        keys |= {"tokens": [*map(trained.id_to_token, range(BOS)), *ADDED], "add_bos_token": None, "scores": None}
        keys |= {"token_type": [NORMAL] * BOS + list(ADDED.values())}
        keys |= {"merges": [" ".join(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]}
        keys = {f"tokenizer.ggml.{name}": value for name, value in keys.items()} | {"tokenizer.chat_template": TEMPLATE}

        def change(metadata, tensors):
            set_keys(keys | (more or {}))(metadata, tensors)
            if edit:
                edit(metadata, tensors)

        return rewrite(llama[1], tmp_path / "model.gguf", change)[0]

    return write


def test_llama_3s_files(byte_level, trained):
    """They leave BOS to the name of their split, and have words that no merges make."""
    hi = trained.encode("hi").ids
    result = through_vllm(
        byte_level("llama-bpe"), encode=[" zyzzyva", "<｜User｜>hi<think>"], chat={}, decode=[USER, THINK, *hi, END]
    )
    assert result["encode"] == [[BOS, WORD], [BOS, USER, *hi, THINK]]
    assert result["chat"] == [BOS, USER, *hi, END]
    assert result["decode"] == "<think>hi"
    assert result["ends"] == [USER, END]


def test_the_keys_override_the_name_of_the_split(byte_level, trained):
    keys = {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": True}
    assert through_vllm(byte_level("llama-bpe", keys), encode=["hi"])["encode"] == [[*trained.encode("hi").ids, USER]]


def test_a_qwen2_file_keeps_its_own_split_beside_another_models_tokenizer(byte_level, trained, tmp_path):
    def as_qwen2(metadata, tensors):
        metadata.update({key.replace("llama.", "qwen2."): metadata.pop(key) for key in list(metadata)})
        set_keys({"general.architecture": "qwen2"})(metadata, tensors)
        norm, kind = tensors["output_norm.weight"]
        for name, size in (("q", 128), ("k", 64), ("v", 64)):
            tensors |= {f"blk.{i}.attn_{name}.bias": (norm[:size], kind) for i in range(2)}

    tokenizers.Tokenizer.from_pretrained(SMOLLM2).save(str(tmp_path / "tokenizer.json"))
    result = through_vllm(byte_level("gpt-2", edit=as_qwen2), encode=["a 1234"])
    assert result["encode"] == [trained.encode("a 1234").ids]
    assert len(result["encode"][0]) == 2  # Qwen2's own split would give each digit a token.


def test_a_template_for_tools_and_one_that_is_only_named(byte_level, trained):
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}]}
    path = byte_level("gpt-2", {"tokenizer.chat_template.tool_use": "{{ '<think>' }}"})
    result = through_vllm(path, chat={}, chat_with_tools=tools)
    assert (result["chat"][0], result["chat_with_tools"]) == (USER, [THINK])
    result = through_vllm(byte_level("gpt-2", {"tokenizer.chat_template": "chatml"}), chat={"tokenize": False})
    assert result["chat"] == "<|im_start|>user\nhi<|im_end|>\n"


def test_a_tokenizer_that_the_user_names_must_be_the_models(byte_level, trained, tmp_path):
    import transformers

    path = byte_level("a new kind")
    assert "is of an unknown kind (gpt2, a new kind); name the original with --tokenizer" in through_vllm(path)
    assert "so the tokenizer is that of another model" in through_vllm(path, {"tokenizer": SMOLLM2})
    transformers.PreTrainedTokenizerFast(tokenizer_object=trained).save_pretrained(tmp_path / "own")
    (tmp_path / "own/config.json").write_text('{"model_type": "llama"}')
    result = through_vllm(path, {"tokenizer": str(tmp_path / "own")}, encode=["hi"])
    assert result["encode"] == [trained.encode("hi").ids]


def test_sentencepiece_keeps_every_space_and_starts_each_stretch_with_one(llama):
    original = sentencepiece.SentencePieceProcessor(str(llama[1].parent / "checkpoint/tokenizer.model"))
    text, space = " ".join(topics["while"].split())[:300].encode("ascii", "ignore").decode(), original["▁"]
    words = original.encode("return the value é😀")
    result = through_vllm(llama[1], encode=[text, " return the value é😀", "</s>return the value é😀"], decode=words)
    assert result["encode"] == [original.encode(text, add_bos=True), [1, space, *words], [1, 2, *words]]
    assert result["decode"] == "return the value é😀"


def test_a_real_byte_level_tokenizer_splits_text_as_its_original_does(tmp_path):
    _, path = convert("llama", tmp_path, vocab_size=SMOLLM2_VOCABULARY)
    text = "<|im_start|>user\n" + topics["formatstrings"] + "   123 é😀"
    assert through_vllm(path, encode=[text])["encode"] == [
        tokenizers.Tokenizer.from_pretrained(SMOLLM2).encode(text).ids
    ]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "It|'|S| 12345| camelCase|+=|\n|\n|(|x"),
        ("starcoder", "It|'|S| |1|2|3|4|5| camelCase|+=|\n|\n|(|x"),
        ("llama-bpe", "It|'S| |123|45| camelCase|+=\n\n|(x"),
        ("qwen2", "It|'S| |1|2|3|4|5| camelCase|+=\n\n|(x"),
        ("tekken", "It|'S| |1|2|3|4|5| camel|Case|+=\n\n|(x"),
        ("gpt-4o", "It'S| |123|45| camel|Case|+=\n\n|(x"),
        ("falcon", "It|'|S| |123|45| camelCase|+=|\n\n|(|x"),
        ("deepseek-coder", "It|'|S| |1|2|3|4|5| camelCase|+=|\n|\n|(|x"),
    ],
)
def test_each_split(pre, words):
    cuts = [tokenizers.pre_tokenizers.Split(tokenizers.Regex(x), "isolated") for x in splits.SPLITS[pre].patterns]
    pieces = tokenizers.pre_tokenizers.Sequence(cuts).pre_tokenize_str(words.replace("|", ""))
    assert "|".join(piece for piece, _ in pieces) == words


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        ("a <|eot_id|> <|file_sep|> <|fim_prefix|>", "<|file_sep|> <|eot_id|>"),
        ("<|end|> <|return|> <|call|>", "<|return|> <|call|>"),
    ],
)
def test_the_tokens_that_end_an_answer(tokens, ends):
    vocabulary = Vocabulary({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": tokens.split()}, 9)
    assert [vocabulary.tokens[i] for i in vocabulary.ends] == ends.split()
