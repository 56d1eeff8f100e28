"""GGUF files from llama.cpp's converter, against the models in Transformers that they were made from."""

import json
from pydoc_data.topics import topics

import gguf
import numpy
import pytest
import sentencepiece
import tokenizers
import transformers

from cpu_ops._runtime import machine
from cpu_ops._vllm_plugin.checkpoints.gguf import files, folder
from tests.vllm_plugin.checkpoints.gguf.files import SMOLLM2, SMOLLM2_VOCABULARY, convert, rewrite, round_like_file
from tests.vllm_plugin.engine import assert_logprobs_match, logprob_errors, run_engine
from tests.vllm_plugin.platform.test_platform_class import outcome
from tests.vllm_plugin.process import in_process

FLOAT = {"dtype": "float32", "enforce_eager": True}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
GEMMA = {"sliding_window": 16, "query_pre_attn_scalar": 32}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "granite": GRANITE | {"tie_word_embeddings": True, "attention_bias": True},
    "granitemoe": GRANITE | EXPERTS,
    "mixtral": EXPERTS,
    "qwen2": {},
    "qwen3": {"rope_parameters": YARN},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
    | {"vocab_size": SMOLLM2_VOCABULARY},
    "gemma": {},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6},
}


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


@pytest.fixture
def float_activations(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_INT4_W4A8", "0")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The rounded model, and its file before rounding."""
    options = {"rope_parameters": LLAMA3_ROPE, "max_position_embeddings": 16384}
    model, path = convert("llama", tmp_path_factory.mktemp("llama"), **options)
    round_like_file(model)
    return model, path


def test_a_file_in_parts_is_served_compiled_with_int8_activations(llama, tmp_path):
    parts = rewrite(llama[1], tmp_path / "model.gguf", split_max_tensors=8)
    assert len(parts) == 3
    result = run_engine(None, parts[0], dtype="float32", max_model_len=512)
    assert 0.001 < logprob_errors(llama[0], result).max() < 0.15
    assert result.plain_weights == 0
    assert result.graph.count("linear + norm + silu + gate (packed 384)") == 2


@pytest.mark.usefixtures("float_activations")
@pytest.mark.parametrize("ranks", [1, 2])
def test_float_activations_give_the_logprobs_of_transformers(llama, ranks, tmp_path):
    [path] = rewrite(llama[1], tmp_path / "model.gguf")
    result = run_engine(None, path, max_model_len=512, **FLOAT, **(on_two_ranks() if ranks == 2 else {}))
    assert_logprobs_match(llama[0], result, 0.001)


def on_two_ranks():
    cpus = machine.allowed_cpus()
    return {"tensor_parallel_size": 2, "env": {"VLLM_CPU_OMP_THREADS_BIND": f"{cpus[0]}|{cpus[-1]}"}}


@pytest.mark.usefixtures("float_activations")
def test_two_ranks_share_each_expert(tmp_path):
    model, source = convert("mixtral", tmp_path, **EXPERTS)
    round_like_file(model)
    [path] = rewrite(source, tmp_path / "model.gguf")
    assert_logprobs_match(model, run_engine(None, path, **FLOAT, **on_two_ranks()), 0.002)


@pytest.mark.usefixtures("float_activations")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture(family, tmp_path):
    model, source = convert(family, tmp_path, **FAMILIES[family])
    round_like_file(model)
    [path] = rewrite(source, tmp_path / "model.gguf")
    assert_logprobs_match(model, run_engine(None, path, **FLOAT), 0.002)


def prepare(path):
    return folder.prepare(files.find(str(path)), path.parent / "cache", with_tokenizer=True)


def test_the_folder_has_the_models_tokenizer_and_rotary_embedding(llama, tmp_path):
    prepared = prepare(*rewrite(llama[1], tmp_path / "model.gguf"))
    original = sentencepiece.SentencePieceProcessor(str(llama[1].parent / "checkpoint/tokenizer.model"))
    text = " ".join(topics["while"].split())[:300].encode("ascii", "ignore").decode()
    assert transformers.AutoTokenizer.from_pretrained(prepared).encode(text) == original.encode(text, add_bos=True)
    assert json.loads((prepared / "config.json").read_text())["rope_parameters"] == LLAMA3_ROPE


def test_a_byte_level_tokenizer_splits_text_and_formats_a_chat_as_the_original_does(tmp_path):
    _, path = convert("llama", tmp_path, vocab_size=SMOLLM2_VOCABULARY)
    ours, original = (transformers.AutoTokenizer.from_pretrained(x) for x in (prepare(path), SMOLLM2))
    chat = [{"role": "user", "content": topics["formatstrings"] + "   123 é😀"}]
    # Transformers' own tokenizer for this model leaves out the rule for digits that its tokenizer.json has.
    expected = tokenizers.Tokenizer.from_pretrained(SMOLLM2).encode(original.apply_chat_template(chat, tokenize=False))
    assert ours.apply_chat_template(chat)["input_ids"] == expected.ids


def test_a_file_that_has_changed_is_read_again(llama, tmp_path):
    [path] = rewrite(llama[1], tmp_path / "model.gguf")
    first = prepare(path)
    assert prepare(path) == first
    rewrite(llama[1], path, lambda metadata, tensors: tensors.pop("output.weight"))
    assert json.loads((prepare(path) / "config.json").read_text())["tie_word_embeddings"]


def set_tensor(name, shape, kind="F32"):
    data = numpy.zeros(shape, numpy.float32 if kind == "F32" else numpy.uint8)
    return lambda metadata, tensors: tensors.update({name: (data, gguf.GGMLQuantizationType[kind])})


def set_text(key, text):
    return lambda metadata, tensors: metadata.update({key: (text, gguf.GGUFValueType.STRING)})


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (set_tensor("blk.1.ffn_up.weight", (2, 66), "IQ2_XXS"), "blk.1.ffn_up.weight has the type IQ2_XXS, which"),
        (set_tensor("blk.1.ffn_up.weight", (2, 128)), r"ffn_up.weight has the shape \[2, 128\], but must have \[192,"),
        (set_tensor("blk.1.ffn_up.scale", (1,)), "it has a tensor blk.1.ffn_up.scale, which"),
        (set_tensor("rope_freqs.weight", (16,)), "rope_freqs.weight scales the rotary embedding otherwise"),
        (lambda metadata, tensors: tensors.pop("blk.0.ffn_norm.weight"), "it has no tensor blk.0.ffn_norm.weight"),
        (lambda metadata, tensors: metadata.pop("llama.block_count"), "it has no llama.block_count"),
        (set_text("general.architecture", "rwkv7"), "its architecture is rwkv7, but must be one of llama,"),
        (set_text("tokenizer.ggml.model", "gpt2"), "its tokenizer is of an unknown kind .* with --tokenizer"),
    ],
)
def test_a_model_that_we_cannot_serve_is_refused_with_the_cause(llama, edit, reason, tmp_path):
    with pytest.raises(ValueError, match=f"cpu-ops cannot serve .*model.gguf: .*{reason}"):
        prepare(*rewrite(llama[1], tmp_path / "model.gguf", edit))


@pytest.mark.parametrize("length", [0, 3, 20, 2000, -40])
def test_a_cut_file_is_refused_by_its_name(llama, length, tmp_path):
    parts = rewrite(llama[1], tmp_path / "model.gguf", split_max_tensors=8)
    parts[1].write_bytes(parts[1].read_bytes()[:length])
    with pytest.raises(ValueError, match=f"cpu-ops cannot serve {parts[1]}: it is cut short"):
        prepare(parts[0])


def test_parts_are_found_from_any_one_or_their_folder_and_must_all_be_there(llama, tmp_path):
    parts = rewrite(llama[1], tmp_path / "model.gguf", split_max_tensors=8)
    assert files.find(str(parts[2])) == files.find(str(tmp_path)) == parts
    renamed = parts[0].rename(tmp_path / "renamed.gguf")
    with pytest.raises(ValueError, match=f"there is no file {parts[0]}"):
        prepare(parts[1])
    with pytest.raises(ValueError, match="it is one of 3 parts"):
        prepare(renamed)
    with pytest.raises(ValueError, match="it has several models, so name one of"):
        prepare(tmp_path)


def test_a_repository_and_a_type_name_the_files_of_that_type(monkeypatch, tmp_path):
    """The repository is one that has been downloaded before."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    revision = 40 * "a"
    snapshot = tmp_path / "models--owner--small-GGUF/snapshots" / revision
    (snapshot / "Q8_0").mkdir(parents=True)
    parts = [snapshot / f"Q8_0/small-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
    for path in (*parts, snapshot / "small.q4_k.gguf", snapshot / "small-Q4_K_M.gguf"):
        path.touch()
    assert files.find("owner/small-GGUF:Q4_K", revision, str(tmp_path)) == [snapshot / "small.q4_k.gguf"]
    assert files.find("owner/small-GGUF:q8_0", revision, str(tmp_path)) == parts
    with pytest.raises(ValueError, match="has no GGUF file of the type Q6_K"):
        files.find("owner/small-GGUF:Q6_K", revision, str(tmp_path))


def ask_for(path, options):
    from vllm import EngineArgs

    return {"outcome": outcome(EngineArgs(model=str(path), **options).create_engine_config)}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"quantization": "cpu_int4"}, "a GGUF model takes no --quantization cpu_int4"),
        ({"load_format": "safetensors"}, "a GGUF model takes no --load-format safetensors"),
        ({"hf_overrides": {"head_dtype": "float32"}}, "cannot obey a head_dtype of torch.float32 with GGUF"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(llama, options, reason):
    assert reason in in_process(ask_for, llama[1], options).outcome


def test_a_damaged_scale_is_refused_by_the_name_of_its_tensor(llama, tmp_path):
    def damage(metadata, tensors):
        tensors["blk.1.ffn_down.weight"][0][5, 1] = 0xFF

    [path] = rewrite(llama[1], tmp_path / "model.gguf", damage)
    log = run_engine(None, path, max_model_len=512, **FLOAT).log
    assert "blk.1.ffn_down.weight is damaged: block 0 of row 5 has a scale that is not finite" in log
