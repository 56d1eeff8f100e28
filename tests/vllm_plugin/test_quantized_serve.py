"""SmolLM2, quantised by llmcompressor with every format on some of its layers, in a real `vllm serve`."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.quantize import formats, quantize
from benchmarks.server import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The first layers are enough to reach each format once, and compile in half of the time."""
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("quantized")
    AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=len(formats(0))).save_pretrained(source)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(source)
    quantize(str(source), folder, list(formats(0)))
    return folder


def test_logprobs_match_transformers_on_the_same_checkpoint(folder):
    prompt = AutoTokenizer.from_pretrained(MODEL).encode(json.__doc__)[:150]
    with serve(str(folder), [], folder / "log") as server:
        options = {"temperature": 0, "logprobs": 0, "echo": True, "return_token_ids": True, "ignore_eos": True}
        choice = server.post("/v1/completions", prompt=prompt, max_tokens=8, **options)["choices"][0]
    assert f"{4 * len(formats(0)) + 1} linear layers" in server.log.read_text()
    tokens = torch.tensor([prompt + choice["token_ids"]])

    @torch.inference_mode()
    def logprobs(path, dtype):
        logits = AutoModelForCausalLM.from_pretrained(path, dtype=dtype)(tokens).logits[0, :-1].float()
        return logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]

    exact = logprobs(folder / "dequantized", torch.float32)
    ours = (torch.tensor(choice["logprobs"]["token_logprobs"][1:]) - exact).abs().mean()
    # Transformers rounds the inputs too, where the checkpoint asks for it.
    theirs = (logprobs(folder, torch.bfloat16) - exact).abs().mean()
    print(ours, theirs)
    assert ours <= 1.25 * theirs
