"""What Transformers, PEFT, accelerate and safetensors do to a prepacked model gives the plain model's result."""

import copy
import warnings

import pytest
import torch

import cpu_ops
from tests.inductor_lowerings.tools import assert_close

hf = pytest.importorskip("transformers")

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("error:.*stay unpacked")]

TOKENS = torch.tensor([[5, 9, 2, 60]])


def save_and_load(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def resize_embeddings(model, _):
    model.resize_token_embeddings(80)
    model.tie_weights()
    return model


def initialise_again(model, _):
    model.apply(model._init_weights)
    return model


def through_safetensors(model, folder):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_model(model, folder / "model")
    model.lm_head.weight.zero_()
    safetensors.load_model(model, folder / "model")
    return model


def lora(merge, **options):
    def change(model, _):
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], **{"init_lora_weights": False} | options)
        adapted = peft.get_peft_model(model, config)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*stay unpacked")  # Merging compares the addresses of tied weights.
            return adapted.merge_and_unload() if merge else adapted

    return change


def offload_to_memory(model, _):
    return pytest.importorskip("accelerate").cpu_offload(model, "cpu")


def offload_to_disk(model, folder):
    return pytest.importorskip("accelerate").disk_offload(model, folder, "cpu")


def set_a_tensor(model, _):
    utils = pytest.importorskip("accelerate.utils")
    utils.set_module_tensor_to_device(model, "model.layers.0.mlp.up_proj.weight", "cpu", torch.randn(48, 32))
    return model


@pytest.mark.parametrize(
    "change",
    [
        save_and_load,
        resize_embeddings,
        initialise_again,
        through_safetensors,
        pytest.param(lora(merge=False), id="LoRA"),
        pytest.param(lora(merge=True), id="merged LoRA"),
        pytest.param(lora(merge=True, use_dora=True), id="merged DoRA"),
        pytest.param(lora(merge=False, init_lora_weights="pissa", r=2), id="PiSSA"),
        offload_to_memory,
        offload_to_disk,
        set_a_tensor,
    ],
)
@torch.no_grad()
def test_the_logits_are_those_of_the_plain_model(change, tmp_path_factory):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True, initializer_range=0.2)
    plain, logits = hf.LlamaForCausalLM(config).eval(), []
    for model in (cpu_ops.prepack(copy.deepcopy(plain)), plain):
        torch.manual_seed(1)
        logits.append(change(model, tmp_path_factory.mktemp("model"))(TOKENS).logits)
    assert_close(*logits)
