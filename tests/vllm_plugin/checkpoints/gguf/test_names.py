"""The ways in which people name a GGUF model, through vLLM's own arguments."""

import shutil
from pathlib import Path

import pytest

from cpu_ops._vllm_plugin.checkpoints.gguf import files, folder, hub
from cpu_ops._vllm_plugin.refusal import Refusal
from tests.vllm_plugin.checkpoints.gguf.files import FLOAT, prepare, rewrite
from tests.vllm_plugin.engine import generate, in_engine, some_prompts
from tests.vllm_plugin.platform.test_platform_class import outcome
from tests.vllm_plugin.process import in_process

LISTED = [
    *("small-Q4_K_M.gguf", "small-UD-Q4_K_M.gguf", "small-UD-Q4_K_XL.gguf", "small.q4_k.gguf", "small-BF16.gguf"),
    *("mmproj-small-F16.gguf", "imatrix_unsloth.gguf", "README.md", "a-IQ4_XS.gguf", "b-IQ4_XS.gguf"),
    *(f"Q8_0/small-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)),
]


def test_parts_are_found_from_any_one_or_their_folder_and_must_all_be_there(llama, tmp_path):
    parts = rewrite(llama[1], tmp_path / "model.gguf", split_max_tensors=8)
    assert files.find(parts[2]) == files.find(tmp_path) == parts
    renamed = parts[0].rename(tmp_path / "renamed.gguf")
    with pytest.raises(Refusal, match=f"there is no file {parts[0]}"):
        prepare(parts[1])
    with pytest.raises(Refusal, match="it is one of 3 parts"):
        prepare(renamed)
    with pytest.raises(Refusal, match="it has several models, so name one of"):
        prepare(tmp_path)


@pytest.fixture
def download(monkeypatch, tmp_path):
    """Stands in for the Hub. Returns the files of a name, which must be all that were fetched."""

    def fetch(repository, allow_patterns, **options):
        assert repository == "owner/small"
        for name in allow_patterns:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        return tmp_path

    def download(name):
        assert hub.is_name(name)
        found = hub.download(name, None, None, None)
        assert sorted(tmp_path.rglob("*.gguf")) == found
        return [str(path.relative_to(tmp_path)) for path in found]

    monkeypatch.setattr(hub.hub, "list_repo_files", lambda repository, **options: LISTED)
    monkeypatch.setattr(hub.hub, "snapshot_download", fetch)
    return download


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("owner/small:Q4_K_M", LISTED[:1]),
        ("hf.co/owner/small:q4_k_m", LISTED[:1]),
        ("owner/small:UD-Q4_K_M", LISTED[1:2]),
        ("owner/small:UD-Q4_K_XL", LISTED[2:3]),
        ("owner/small:Q4_K_XL", LISTED[2:3]),
        ("owner/small:Q4_K", LISTED[3:4]),
        ("owner/small:Q8_0", LISTED[-2:]),
        ("owner/small/small-BF16.gguf", LISTED[4:5]),
        ("https://huggingface.co/owner/small/blob/main/Q8_0/small-Q8_0-00002-of-00002.gguf", LISTED[-2:]),
    ],
)
def test_a_name_on_the_hub_fetches_just_its_files(download, name, expected):
    assert download(name) == expected


def test_a_type_that_is_missing_or_ambiguous_gets_the_choices(download, tmp_path):
    with pytest.raises(
        Refusal, match=r"types that it has are BF16, IQ4_XS, Q4_K, Q4_K_M, Q8_0, UD-Q4_K_M, UD-Q4_K_XL$"
    ):
        download("owner/small:F16")
    with pytest.raises(Refusal, match=r"name one of owner/small/a-IQ4_XS\.gguf, owner/small/b-IQ4_XS\.gguf"):
        download("owner/small:IQ4_XS")
    assert not list(tmp_path.iterdir())


def file_behind(name, hub_cache=None):
    import huggingface_hub
    from vllm import EngineArgs

    def find():
        model = EngineArgs(model=str(name)).create_engine_config().model_config
        return model.served_model_name, folder.read_index(Path(model.model)).tensors["output_norm.weight"].path

    if hub_cache:  # The environment's settings were read before the fork.
        huggingface_hub.constants.HF_HUB_OFFLINE, huggingface_hub.constants.HF_HUB_CACHE = True, str(hub_cache)
    return {"outcome": outcome(find)}


def test_a_file_with_no_extension(llama, tmp_path):
    blob = shutil.copy(llama[1], tmp_path / "sha256-74701a8c")
    assert in_process(file_behind, blob).outcome == (str(blob), str(blob))


@pytest.mark.parametrize("name", ["owner/small:Q8_0", "owner/small/small-Q8_0.gguf"])
def test_offline_a_name_finds_what_was_downloaded_before(llama, name, tmp_path):
    repository, revision = tmp_path / "models--owner--small", 40 * "a"
    for part in ("refs", f"snapshots/{revision}"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    path = shutil.copy(llama[1], repository / f"snapshots/{revision}/small-Q8_0.gguf")
    assert in_process(file_behind, name, tmp_path).outcome == (name, str(path))
    assert "the Hub did not give it" in in_process(file_behind, "owner/other:Q8_0", tmp_path).outcome


def generate_and_count_drafts(llm, prompts):
    result = generate(llm, prompts)
    return result | {"accepted": sum(x.value for x in llm.get_metrics() if x.name.endswith("num_accepted_tokens"))}


@pytest.mark.parametrize(("target", "draft"), [("file", "checkpoint"), ("checkpoint", "file"), ("file", "file")])
def test_a_file_as_the_target_or_as_the_draft(llama, target, draft):
    models, prompts = {"file": llama[1], "checkpoint": llama[1].with_name("checkpoint")}, some_prompts()
    spec = {"model": str(models[draft]), "method": "draft_model", "num_speculative_tokens": 3}
    options = FLOAT | {"max_model_len": 512, "disable_log_stats": False}
    result = in_engine(generate_and_count_drafts, models[target], prompts, speculative_config=spec, **options)
    assert result.steps == in_engine(generate, models[target], prompts, **options).steps
    assert result.accepted >= 9
