"""SmolLM2, quantised by llmcompressor with every format on some of its layers, in a real `vllm serve`."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.quantize import formats, quantize
from cpu_ops._runtime import machine
from cpu_ops._testing.reference import round_by_rows
from tests.vllm_plugin.process import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The first layers are enough to reach each format once, and compile in half of the time."""
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("quantized")
    AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=len(formats(0))).save_pretrained(source)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(source)
    quantize(str(source), folder, list(formats(0)))
    return folder


def dequantized(folder, dtype):
    """In Transformers, with inputs rounded where the checkpoint asks for int8."""
    model = AutoModelForCausalLM.from_pretrained(folder / "dequantized", dtype=dtype)
    state = load_file(folder / "model.safetensors")
    for i, (_, inputs) in enumerate(formats(0).values()):
        for name, layer in model.model.layers[i].named_modules(prefix=f"model.layers.{i}"):
            if name.endswith("_proj") and inputs and inputs["type"] == "int":
                fixed = (state.get(f"{name}.input_{key}") for key in ("scale", "zero_point"))
                rounding = (
                    "int8" if inputs.get("symmetric", True) else "int8_asymmetric",
                    *(x if x is None else x.item() for x in fixed),
                )
                layer.register_forward_pre_hook(lambda _, x, how=rounding: round_by_rows(x[0], *how)[0].to(dtype))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["native", "zentorch"])
def test_logprobs_are_about_as_close_to_the_dequantised_model_as_its_own_in_bfloat16(provider, folder):
    if provider == "zentorch" and not machine.is_zen_with_avx512():
        pytest.skip("zentorch takes bfloat16 only on Zen with AVX-512")
    prompt = AutoTokenizer.from_pretrained(MODEL).encode(json.__doc__)[:150]
    with serve(str(folder), [], folder / "log", env={"CPU_OPS_PROVIDER": provider}) as server:
        options = {"temperature": 0, "logprobs": 0, "echo": True, "return_tokens_as_token_ids": True}
        choice = server.post("/v1/completions", prompt=prompt, max_tokens=8, ignore_eos=True, **options)["choices"][0]
    assert f"provider {provider}, {4 * len(formats(0)) + 1} linear layers" in server.log.read_text()
    assert "uses its own kernels in place of" not in server.log.read_text()
    tokens = torch.tensor([[int(x.removeprefix("token_id:")) for x in choice["logprobs"]["tokens"]]])
    assert tokens[0, :-8].tolist() == prompt

    @torch.inference_mode()
    def logprobs(dtype):
        logits = dequantized(folder, dtype)(tokens).logits[0, :-1].float()
        return logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]

    exact = logprobs(torch.float32)
    ours = (torch.tensor(choice["logprobs"]["token_logprobs"][1:]) - exact).abs().mean()
    theirs = (logprobs(torch.bfloat16) - exact).abs().mean()
    assert ours <= 2 * theirs  # Rounding to int8 magnifies small differences.
