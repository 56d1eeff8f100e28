"""Files of the newer architectures, from llama.cpp's converter, against Transformers and against llama.cpp."""

import os
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy
import pytest
import torch
import transformers

from cpu_ops._testing.samples import gguf_blocks
from tests.cases import slow_among
from tests.vllm_plugin.checkpoints.gguf import models
from tests.vllm_plugin.checkpoints.gguf.files import FLOAT, convert, convert_checkpoint, rewrite, round_like_file
from tests.vllm_plugin.checkpoints.gguf.test_gguf import EXPERTS, on_two_ranks
from tests.vllm_plugin.checkpoints.gguf.test_tokenizer import through_vllm
from tests.vllm_plugin.engine import assert_logprobs_match, in_engine, run_engine

pytestmark = pytest.mark.usefixtures("float_activations")

IN_CI = ("qwen35moe", "gemma4", "gpt-oss")
CONTEXT = 64
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def converted(name, folder, **changes):
    model = models.build(name, **changes)
    models.save(name, model, folder / "checkpoint")
    path = convert_checkpoint(folder, *["--no-mtp"] * name.startswith("qwen"))
    assert gguf.GGUFReader(path).fields["general.architecture"].contents() == name.split()[0]
    return model, path


@pytest.mark.parametrize("name", slow_among(models.MODELS, *(x for x in models.MODELS if x not in IN_CI)))
def test_a_file_gives_the_logprobs_of_transformers(name, tmp_path):
    model, path = converted(name, tmp_path)
    assert_logprobs_match(model, run_engine(None, path, max_model_len=512, **FLOAT), 0.002)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss", "deepseek2"])
def test_two_ranks(name, tmp_path):
    model, path = converted(name, tmp_path)
    assert_logprobs_match(model, run_engine(None, path, max_model_len=512, **FLOAT, **on_two_ranks()), 0.002)


def score(llm, tokens):
    from vllm import SamplingParams

    [output] = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0))
    logprobs = [step[token].logprob for token, step in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)]
    return {"logprobs": logprobs, "tokens": llm.get_tokenizer().encode(topics["types"][:2000])[:CONTEXT]}


def llama_cpps_scores(programs, path):
    """Returns the tokens of a text, and the logprobs of those in its second half."""
    (text := path.with_name("text")).write_text(topics["types"][:2000])
    saved = path.with_name("logits")
    options = ["-c", CONTEXT, "-b", CONTEXT, "--chunks", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    command = [programs / "llama-perplexity", "-m", path, "-f", text, "--kl-divergence-base", saved, *options]
    subprocess.run(list(map(str, command)), check=True)
    # After a header of 20 bytes and the tokens, each position has a scale, a least logprob, and 16 bits for each token.
    tokens = numpy.fromfile(saved, numpy.int32, CONTEXT, offset=20)
    rows = numpy.fromfile(saved, numpy.uint16, offset=20 + 4 * CONTEXT).reshape(CONTEXT // 2 - 1, -1)
    scales, least = rows[:, :4].copy().view(numpy.float32).T
    return tokens.tolist(), torch.from_numpy(least + scales * rows[range(len(rows)), 4 + tokens[CONTEXT // 2 + 1 :]])


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP must name a built checkout of llama.cpp")
@pytest.mark.parametrize("name", models.MODELS)
def test_a_file_of_llama_cpps_quantiser_gives_its_tokens_and_logprobs(name, tmp_path):
    """llama.cpp would round its activations, which would hide a small fault. So it dequantises the file first."""
    programs, path = Path(os.environ["LLAMA_CPP"], "build/bin"), tmp_path / "Q4_K_M.gguf"
    # llama.cpp rounds the edges of YaRN's ramp even where a file says not to.
    changes = {"rope_parameters": models.YARN | {"truncate": True}} if name == "gpt-oss" else {}
    subprocess.run([programs / "llama-quantize", converted(name, tmp_path, **changes)[1], path, "Q4_K_M"], check=True)
    subprocess.run([programs / "llama-quantize", "--allow-requantize", path, tmp_path / "F32.gguf", "F32"], check=True)
    tokens, expected = llama_cpps_scores(programs, tmp_path / "F32.gguf")
    result = in_engine(score, path, tokens, max_model_len=512, skip_tokenizer_init=False, **FLOAT)
    assert result.tokens == tokens
    errors = (torch.tensor(result.logprobs[-len(expected) :]) - expected).abs()
    assert errors.max() < 0.02, errors


def test_gemma_4s_tokenizer(tmp_path):
    texts, path = [topics["types"][:3000], " Où?\n\n\n東京  <eos>"], converted("gemma4", tmp_path)[1]
    original = transformers.AutoTokenizer.from_pretrained(tmp_path / "checkpoint")
    expected = [[original.bos_token_id, *original.encode(text, add_special_tokens=False)] for text in texts]
    assert through_vllm(path, encode=texts)["encode"] == expected


def embed(llm, texts):
    return {"vectors": [output.outputs.embedding for output in llm.embed(texts)]}


def test_bert(tmp_path):
    from huggingface_hub import snapshot_download

    snapshot_download(
        MINILM, local_dir=tmp_path / "checkpoint", allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    texts = ["A man is playing a guitar.", "Où est l'Hôtel de Ville? 東京, unaffable!"]
    options = {"runner": "pooling", "skip_tokenizer_init": False, "max_num_batched_tokens": 512}
    result = in_engine(embed, convert_checkpoint(tmp_path), texts, **options, **FLOAT)
    model, tokenizer = (x.from_pretrained(MINILM) for x in (transformers.AutoModel, transformers.AutoTokenizer))
    for text, vector in zip(texts, result.vectors, strict=True):
        expected = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(vector), expected / expected.norm(), rtol=0, atol=1e-4)


def test_experts_whose_gate_and_up_are_of_different_grid_types(tmp_path):
    model, source = convert("mixtral", tmp_path, **EXPERTS, hidden_size=256, intermediate_size=256)
    round_like_file(model)
    experts = model.model.layers[1].mlp.experts
    weights = (*experts.gate_up_proj.data.chunk(2, 1), experts.down_proj.data)

    def edit(metadata, tensors):
        for name, weight, kind in zip(("gate", "up", "down"), weights, ("IQ2_XS", "IQ3_S", "IQ1_M"), strict=True):
            blocks = gguf_blocks(4 * 256, 256, kind).view(4, 256, -1).numpy()
            weight.copy_(torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])))
            tensors[f"blk.1.ffn_{name}_exps.weight"] = blocks, gguf.GGMLQuantizationType[kind]

    [path] = rewrite(source, tmp_path / "model.gguf", edit)
    result = run_engine(None, path, dtype="float32")
    assert_logprobs_match(model, result, 0.002)
    assert (result.graph.count("_moe"), result.graph.count("_expert_linear")) == (1, 3)
    assert "Decode steps are replayed" in result.log
    assert "IQ1_M, IQ2_XS, IQ3_S are unpacked" in result.log
