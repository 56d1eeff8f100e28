"""A quantised model keeps its size and its bits when it is saved."""

import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._inductor import config

import cpu_ops
import inductor_lowerings

TOKENS = torch.tensor([[3, 500, 7]])
FLOAT32_BYTES = 4 * 512 * (512 + 1024 + 1024)
CODE_BYTES = 2_000_000


def model_of(quantize):
    layers = [nn.Embedding(512, 512), nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.Linear(512, 512)]
    layers[4].weight = layers[0].weight
    return cpu_ops.prepack(nn.Sequential(*layers), quantize=quantize)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("quantize", ["int12", "int8", "int4"])
def test_a_pickle(quantize):
    model = model_of(quantize)
    loaded = pickle.loads(saved := pickle.dumps(model))
    assert len(saved) < 0.4 * FLOAT32_BYTES
    assert loaded[0].weight is loaded[4].weight
    assert torch.equal(loaded(TOKENS), model(TOKENS))


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program(decompose, strict):
    model, file = model_of("int8"), io.BytesIO()
    program = torch.export.export(model, (TOKENS,), strict=strict)
    torch.export.save(program.run_decompositions() if decompose else program, file)
    assert len(file.getvalue()) < 0.35 * FLOAT32_BYTES
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert "cpu_ops._" not in loaded.graph_module.code
    assert torch.equal(loaded.module()(TOKENS), model(TOKENS))


@pytest.mark.native
@pytest.mark.parametrize("frozen", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_aotinductor_package(frozen, tmp_path):
    model = model_of("int8")
    program = torch.export.export(model, (TOKENS,))
    inductor_lowerings.enable() if frozen else None
    try:
        with config.patch(freezing=frozen):
            package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    finally:
        inductor_lowerings.disable()
    assert Path(package).stat().st_size < 0.35 * FLOAT32_BYTES + CODE_BYTES
    loaded = torch._inductor.aoti_load_package(package)
    with torch.profiler.profile() as profile:
        assert torch.equal(loaded(TOKENS), model(TOKENS))
    assert any(event.name == "cpu_ops::gguf_linear" for event in profile.events()) != frozen
