"""The comparison of two releases of vLLM, on real ones and on a copy that is changed on purpose."""

import shutil
import subprocess
import sys

import pytest

from tests.upstream.__main__ import HEADINGS, compare, installed
from tests.upstream.source import Source

GONE, SIGNATURE, SOURCE, ADDED = HEADINGS
SAMPLER = "vllm.v1.worker.cpu.sampler"


def test_the_installed_vllm_has_all_that_the_plugin_names():
    count, report = compare(*2 * [Source(installed())])
    assert count > 250
    assert report == {heading: {} for heading in HEADINGS}


def test_each_kind_of_change_is_named_and_a_comment_is_not(tmp_path):
    def only_python(folder, names):
        return [name for name in names if "." in name and not name.endswith(".py")]

    def edit(file, old, new):
        text = (tmp_path / "vllm" / file).read_text()
        assert old in text
        (tmp_path / "vllm" / file).write_text(text.replace(old, new))

    shutil.copytree(installed() / "vllm", tmp_path / "vllm", ignore=only_python)
    (tmp_path / "vllm/scalar_type.py").unlink()
    edit("v1/worker/cpu/sampler.py", "class CPUWatermarkSampler(", "class CpuWatermarkSampler(")
    edit("v1/worker/cpu/sampler.py", "def get_top_k_top_p(", "def fresh(self): ...\n    def get_top_k_top_p(extra, /,")
    edit(
        "v1/worker/cpu/sampler.py", "assert not use_fused_sampler", "# A remark.\n        assert not use_fused_sampler"
    )
    edit("v1/worker/cpu/logprob.py", "def _compute_token_ranks(logits", "def _compute_token_ranks(scores")
    edit("v1/worker/cpu/standalone_model_runner.py", "self.free_states(scheduler_output)", "self.something_else()")
    _, report = compare(Source(installed()), Source(tmp_path))

    renamed = {f"{module}:CPUWatermarkSampler" for module in (SAMPLER, "vllm.v1.worker.cpu.standalone_model_runner")}
    assert set(report[GONE]) == {"vllm.scalar_type:scalar_types", *renamed}
    assert report[GONE][f"{SAMPLER}:CPUWatermarkSampler"][1].endswith(f"{SAMPLER}:CpuWatermarkSampler")
    ranks = "vllm.v1.worker.cpu.logprob:_compute_token_ranks"
    assert set(report[SIGNATURE]) == {f"{SAMPLER}:CPUSamplingStates.get_top_k_top_p", ranks}
    step = "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner.execute_model"
    assert set(report[SOURCE]) == {ranks, step}
    assert "runner.replayer follows it" in report[SOURCE][step][0]
    assert "+ self.something_else()" in report[SOURCE][step]
    assert {path: lines[1] for path, lines in report[ADDED].items()} == {f"{SAMPLER}:CPUSamplingStates": "fresh"}


def run(*arguments):
    return subprocess.run([sys.executable, "-m", "tests.upstream", *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_it_names_what_broke_between_two_real_wheels():
    result = run("--old", "0.35.0", "0.36.0")
    assert result.returncode == 1
    for words in (
        "scaled_mm.ScaledMMLinearKernel:Int8ScaledMMLinearKernel",
        "ZentorchInt8ScaledMMLinearKernel",
        "- has_topp_only_rows: bool",
        "- vocab_size: int",
        "+ gate, projected_states = self._project_in(hidden_states)",
    ):
        assert words in result.stdout


def test_what_is_no_release_is_refused(tmp_path):
    assert "is not a wheel, a folder that holds vllm/, or a version" in run(tmp_path).stderr
