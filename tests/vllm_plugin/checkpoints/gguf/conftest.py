import pytest
import torch

from tests.vllm_plugin.checkpoints.gguf.files import LLAMA3_ROPE, convert, round_like_file


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


@pytest.fixture
def float_activations(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_INT4_W4A8", "0")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The rounded model, and its file before rounding."""
    torch.manual_seed(0)
    options = {"rope_parameters": LLAMA3_ROPE, "max_position_embeddings": 16384}
    model, path = convert("llama", tmp_path_factory.mktemp("llama"), **options)
    round_like_file(model)
    return model, path
