"""Small random models, compiled and run by vLLM under emulation, against Transformers on this machine."""

import pickle
import subprocess
from pathlib import Path

import pytest
import torch

from tests.foreign.models import WRITERS
from tests.foreign.wheels import folder_of
from tests.isas.targets import ROOT
from tests.vllm_plugin.engine import SAMPLINGS, assert_sampling_is_obeyed, crowd_of_prompts, logprob_errors
from tests.vllm_plugin.process import Result

pytestmark = pytest.mark.parametrize("name", WRITERS)


@pytest.fixture(scope="session")
def results(cpu, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp(cpu.name)
    torch.manual_seed(0)
    prompts = crowd_of_prompts()
    # With a prefix cache, a request that runs again alone would read what it computed in the crowd.
    options = {"enable_prefix_caching": False, "disable_log_stats": False}
    jobs = [
        (str(folder / name), str(x.folder), prompts, SAMPLINGS, options | x.options | {"dtype": x.dtype})
        for name, x in models.items()
    ]
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    # The checkout comes last on the path, so that it supplies the tests and nothing else.
    program = "import sys; sys.path.append(sys.argv[1]); from tests.foreign import engines; engines.run(sys.argv[2])"
    subprocess.run([*cpu.program("python"), "-c", program, ROOT, folder / "jobs"], env=cpu.variables(), check=True)
    return {name: Result(**pickle.loads((folder / name).read_bytes())) for name in models}


def test_the_wheel_runs_on_the_cpus_best_isa(cpu, results, name):
    result = results[name]
    print(result.versions)
    assert (result.machine, result.isa) == (cpu.architecture, cpu.isa)
    assert result.vllm_architecture == {"aarch64": "ARM", "ppc64le": "POWERPC"}[cpu.architecture]
    assert Path(result.package).is_relative_to(folder_of(cpu.architecture) / "venv")


def test_logprobs_match(models, results, name):
    error = logprob_errors(models[name].reference, results[name]).max()
    print(f"largest error: {error:.2g}")
    assert error <= models[name].tolerance


def test_top_k_and_top_p_are_obeyed(models, results, name):
    assert_sampling_is_obeyed(models[name].reference, results[name], SAMPLINGS, models[name].tolerance)


def test_the_graph_holds_our_fused_ops(models, results, name):
    graph = results[name].graph
    ours = [line for line in graph.splitlines() if not line.startswith("stock:")]
    assert ours == models[name].ops if models[name].ops else "paged_attention" in ours
    assert not {"mm", "addmm", "bmm"} & set(graph.split())


def test_it_ran_in_bursts_and_drafted_if_asked_to(models, results, name):
    assert max(results[name].bursts) > 1
    assert results[name].drafts > 0 or "speculative_config" not in models[name].options


def test_a_request_has_the_same_bits_alone_and_in_a_crowd(results, name):
    assert results[name].alone == results[name].steps
