"""A second start takes the graph that the first one saved, unless the checkpoint has changed what it holds."""

import pytest
import torch
import transformers

import cpu_ops
from cpu_ops._vllm_plugin.runner import fingerprint
from tests.vllm_plugin.engine import HEADS, SHAPE
from tests.vllm_plugin.process import serve


def fingerprint_of(scale=1.0, compress=False):
    layer = torch.nn.Linear(2, 2)
    layer.packed = cpu_ops.pack_weight(torch.randn(256, 256, dtype=torch.bfloat16), compress=compress)
    layer.k_scale = scale
    return fingerprint.of(torch.nn.Sequential(layer))


def test_the_fingerprint_follows_constants_and_not_weights():
    assert fingerprint_of() == fingerprint_of()
    assert len({fingerprint_of(), fingerprint_of(scale=0.5), fingerprint_of(compress=True)}) == 3


@pytest.mark.parametrize(
    "family", ["granite", "llama"]
)  # vLLM has a class for one, and takes Transformers' for the other.
def test_a_second_start_loads_the_graph_and_serves_new_weights(family, tmp_path):
    folder, prompt = tmp_path / "model", torch.randint(3, 256, (40,)).tolist()
    for is_second in (False, True):
        config = transformers.AutoConfig.for_model(family, **SHAPE, **HEADS)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        model.save_pretrained(folder)
        flags = ["--dtype", "float32", "--skip-tokenizer-init", "--kv-cache-memory-bytes", str(1 << 26)]
        with serve(str(folder), flags, tmp_path / "log", env={"VLLM_CACHE_ROOT": str(tmp_path / "cache")}) as server:
            options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
            tokens = server.post("/v1/completions", prompt=prompt, **options)["choices"][0]["token_ids"]
        assert tokens == model(torch.tensor([prompt + tokens])).logits[0, 39:-1].argmax(-1).tolist()
        assert ("Directly load AOT compilation" in server.log.read_text()) == is_second
