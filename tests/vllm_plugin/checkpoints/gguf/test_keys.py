"""Each key that changes what a model computes, or how it is used, is obeyed or refused."""

import copy
import json

import gguf
import numpy
import pytest
import torch
import transformers

from cpu_ops._vllm_plugin.checkpoints.gguf import folder
from cpu_ops._vllm_plugin.refusal import Refusal
from tests.vllm_plugin.checkpoints.gguf.files import FLOAT, as_nvfp4, prepare, rewrite, set_keys
from tests.vllm_plugin.engine import assert_logprobs_match, in_engine, run_engine, some_prompts
from tests.vllm_plugin.platform.test_platform_class import outcome
from tests.vllm_plugin.process import in_process

pytestmark = pytest.mark.usefixtures("float_activations")


def with_keys(llama, tmp_path, keys):
    """The model's file, with no scaling of Llama 3's."""

    def edit(metadata, tensors):
        del tensors["rope_freqs.weight"]
        set_keys({"llama.context_length": 512} | keys)(metadata, tensors)

    return rewrite(llama[1], tmp_path / "model.gguf", edit)[0]


def with_rope(model, **rope):
    config = copy.deepcopy(model.config)
    config.rope_parameters, config.max_position_embeddings = {"rope_theta": 1e4, "rope_type": "default"} | rope, 512
    twin = transformers.LlamaForCausalLM(config).eval()
    twin.load_state_dict(model.state_dict())
    return twin


LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("keys", "rope"),
    [
        ({"scale_linear": 4.0}, LINEAR),
        ({"scaling.factor": 4.0}, LINEAR),
        ({"scaling.factor": 4.0, "scaling.type": "none"}, {}),
        (
            {"scaling.factor": 4.0, "scaling.type": "yarn", "scaling.attn_factor": 1.5}
            | {"scaling.original_context_length": 128},
            YARN | {"attention_factor": 1.5 * 1.13863},
        ),
    ],
    ids=["the old key", "no type", "turned off", "YaRN's factor"],
)
def test_the_rotary_embedding_is_scaled(llama, keys, rope, tmp_path):
    keys = {f"llama.rope.{name}": value for name, value in keys.items()} | {"llama.attention.head_count_kv": [2, 2]}
    result = run_engine(None, with_keys(llama, tmp_path, keys), max_model_len=512, **FLOAT)
    assert_logprobs_match(with_rope(llama[0], **rope), result, 0.002)


@pytest.mark.parametrize(
    "keys",
    [
        {"general.architecture": "rwkv7"},
        {"llama.attention.head_count_kv": [2, 4]},
        {"llama.attention.value_length": 16},
        {"llama.embedding_length_out": 64},
        {"llama.nextn_predict_layers": 1},
        {"llama.pooling_type": 4},
        {"llama.rope.dimension_count": 16},
        {"llama.rope.scaling.type": "longrope"},
        {"llama.rope.scaling.attn_factor": 2.0},
        {"prism.hadamard.version": 1},
        {"tokenizer.ggml.suppress_tokens": [5]},
        {"general.sampling.mirostat": 2},
        {"general.sampling.penalty_last_n": 64, "general.sampling.penalty_repeat": 1.2},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_key_that_we_cannot_obey_is_refused_by_name(llama, keys, tmp_path):
    with pytest.raises(Refusal, match=next(iter(keys)).removeprefix("general.") + " is"):
        prepare(with_keys(llama, tmp_path, keys))


def embed(llm, prompts):
    outputs = llm.embed([{"prompt_token_ids": prompt} for prompt in prompts])
    return {"embeddings": torch.tensor([output.outputs.embedding for output in outputs])}


@pytest.mark.parametrize(("pooling", "is_causal"), [(1, False), (1, True), (2, False), (3, True)])
def test_a_model_that_embeds(llama, pooling, is_causal, tmp_path):
    path = with_keys(llama, tmp_path, {"llama.pooling_type": pooling, "llama.attention.causal": is_causal})
    prompts, model = some_prompts(), with_rope(llama[0]).model
    result = in_engine(embed, path, prompts, max_num_batched_tokens=512, skip_tokenizer_init=False, **FLOAT)
    for prompt, embedding in zip(prompts, result.embeddings, strict=True):
        mask = None if is_causal else torch.zeros(1, 1, len(prompt), len(prompt))
        states = model(torch.tensor([prompt]), attention_mask=mask).last_hidden_state[0]
        expected = {1: states.mean(0), 2: states[0], 3: states[-1]}[pooling]
        torch.testing.assert_close(embedding, expected / expected.norm(), atol=1e-4, rtol=0)


def configure(path, options):
    from vllm import EngineArgs

    def describe():
        model = EngineArgs(model=str(path), **options).create_engine_config().model_config
        return model.dtype, model.get_diff_sampling_param()

    return {"outcome": outcome(describe)}


def test_the_file_gives_the_default_sampling_unless_the_user_does(llama, tmp_path):
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
    path = with_keys(llama, tmp_path, {f"general.sampling.{name}": value for name, value in sampling.items()})
    expected = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}
    assert in_process(configure, path, {}).outcome[1] == expected
    path = with_keys(llama, tmp_path, {"general.sampling.mirostat": 2})
    assert "--generation-config vllm serves it" in in_process(configure, path, {}).outcome
    assert in_process(configure, path, {"generation_config": "vllm"}).outcome[1] == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_floats_keep_their_values(llama, dtype, tmp_path):
    """The file holds them in F32 and F16, as llama.cpp's converter does whatever the checkpoint had."""

    def round_floats(metadata, tensors):
        for name, (data, kind) in tensors.items():
            if kind.name in ("F32", "F16") and name != "rope_freqs.weight":
                tensors[name] = torch.tensor(data).to(dtype).float().numpy().astype(data.dtype), kind

    [path] = rewrite(llama[1], tmp_path / "model.gguf", round_floats)
    assert in_process(configure, path, {}).outcome[0] == dtype
    assert in_process(configure, path, {"dtype": "bfloat16"}).outcome[0] == torch.bfloat16


def test_nvfp4_with_its_scales(llama, tmp_path):
    model, kinds = with_rope(llama[0]), gguf.GGMLQuantizationType

    def edit(metadata, tensors):
        del tensors["rope_freqs.weight"]
        for name, scale in (("gate", 0.02), ("up", 0.05), ("down", 0.03)):
            weight, stem = getattr(model.model.layers[1].mlp, f"{name}_proj").weight, f"blk.1.ffn_{name}"
            blocks, weight.data = as_nvfp4(weight.shape, scale)
            tensors[f"{stem}.weight"] = blocks, kinds.NVFP4
            for kind, value in (("scale", scale), ("input_scale", 7)):
                tensors[f"{stem}.{kind}"] = numpy.array([value], numpy.float32), kinds.F32

    [path] = rewrite(llama[1], tmp_path / "model.gguf", edit)
    assert_logprobs_match(model, run_engine(None, path, max_model_len=512, **FLOAT), 0.002)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"quantization": "cpu_int4"}, "a GGUF model takes no --quantization cpu_int4"),
        ({"load_format": "safetensors"}, "a GGUF model takes no --load-format safetensors"),
        (
            {"dtype": "bfloat16", "hf_overrides": {"head_dtype": "float32"}},
            "cannot obey a head_dtype of torch.float32 with GGUF",
        ),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(llama, options, reason):
    assert reason in in_process(configure, llama[1], options).outcome


def test_gemma_2_has_its_soft_caps_even_if_the_file_does_not_say_so(llama, tmp_path):
    def as_gemma2(metadata, tensors):
        del tensors["rope_freqs.weight"]
        metadata.update({key.replace("llama.", "gemma2."): metadata.pop(key) for key in list(metadata)})
        set_keys({"general.architecture": "gemma2"})(metadata, tensors)
        for name in ("post_attention_norm", "post_ffw_norm"):
            tensors |= {f"blk.{i}.{name}.weight": tensors["output_norm.weight"] for i in range(2)}

    prepared = prepare(*rewrite(llama[1], tmp_path / "model.gguf", as_gemma2))
    config = json.loads((prepared / "config.json").read_text())
    assert (config["attn_logit_softcapping"], config["final_logit_softcapping"]) == (50, 30)
    assert folder.read_index(prepared).dtype == "float32"
