"""scripts/install-serving, and its use by `make serve`. The tests that install for real take minutes."""

import importlib.metadata
import json
import os
import re
import shlex
import shutil

import pytest

from cpu_ops._cli.timing.server import serve
from tests.packaging.commands import ROOT, run

SCRIPT = ROOT / "scripts/install-serving"


def packages_in(environment):
    listing = run(environment / "bin/pip", "list", "--format", "json").stdout
    return {package["name"].lower().replace("_", "-"): package["version"] for package in json.loads(listing)}


def assert_serves(environment, folder):
    vllm = f"cd {shlex.quote(str(folder))} && exec {shlex.quote(str(environment / 'bin/vllm'))}"
    flags = ["--kv-cache-memory-bytes", str(256 << 20)]
    with serve("HuggingFaceTB/SmolLM2-135M-Instruct", flags, folder / "server.log", vllm) as server:

        def answer(**options):
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            reply = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=20, **options)
            return reply["choices"][0]["message"]["content"]

        assert "Paris" in answer()
        # Structured output comes from xgrammar, whose requirement of Triton the script ignores.
        assert answer(structured_outputs={"choice": ["red", "blue"]}) in ("red", "blue")
        assert "cpu-ops: ISA" in server.log.read_text()


@pytest.fixture(scope="module")
def small(wheel, tmp_path_factory):
    environment = tmp_path_factory.mktemp("small")
    run(SCRIPT, environment, wheel)
    yield environment
    shutil.rmtree(environment)


def test_the_script_pins_the_versions_that_the_tests_run_on():
    pins = dict(re.findall(r"^(\w*(?:vllm|torch)\w*)='?([^\s']+)'?$", SCRIPT.read_text(), re.MULTILINE))
    project = (ROOT / "pyproject.toml").read_text()
    assert f'vllm = ["{pins["vllm"]}", "{pins["torch"]}"]' in project
    assert f'dependencies = ["torch>={pins["oldest_torch"].removesuffix(".0")}"' in project
    assert pins["torchvision"] in importlib.metadata.requires("vllm")


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], {}, "usage: "),
        (["--small"], {}, "usage: "),
        (["new", "missing.whl"], {}, "'missing.whl' is not a wheel, a folder or a URL"),
        (["."], {}, "exists, and is not a Python environment"),
        (["notes.txt"], {}, "exists, and is not a Python environment"),
        (["new"], {"PYTHON": "false"}, "vLLM needs Python 3.11 to 3.14"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, variables, message, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert message in run(SCRIPT, *arguments, cwd=tmp_path, status=2, **variables).stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.txt": "mine"}


def test_a_silent_step_shows_progress(tmp_path):
    real_sleep = shutil.which("sleep")
    for name, body in {"sleep": f"{real_sleep} 0.1", "uv": f"{real_sleep} 1; exit 3"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "UV": str(tmp_path / "uv")}
    assert "cpu-ops: still installing, after " in run(SCRIPT, tmp_path / "new", status=3, **variables).stderr


@pytest.mark.parametrize(
    ("setting", "environment"),
    [("PORT=8000", ".venv-serve"), ("SERVE_VENV=.venv", ".venv"), ("CPU_OPS_PROVIDER=zentorch", ".venv")],
)
def test_make_serve_installs_the_test_tools_only_when_it_serves_from_their_environment(setting, environment):
    commands = run("make", "--dry-run", "--always-make", "serve", setting, cwd=ROOT, MAKEFLAGS="").stdout
    assert f"{environment}/bin/vllm serve" in commands
    assert ("--extra dev" in commands) == (environment == ".venv")
    assert ("scripts/install-serving .venv-serve" in commands) == (environment == ".venv-serve")


@pytest.mark.slow
def test_the_install_is_under_3_gb_with_nothing_for_gpus_tests_or_builds(small):
    packages = packages_in(small)
    assert packages["torch"].endswith("+cpu")
    assert packages["vllm"].endswith("+empty")
    unwanted = "nvidia|cuda|triton|pytest|hypothesis|mypy|ruff|clang|matplotlib|zentorch|cmake|scikit-build"
    assert [name for name in packages if re.search(unwanted, name)] == []
    assert int(run("du", "-sk", small).stdout.split()[0]) * 1024 < 3e9


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_outside_the_checkout(source, small, wheel, tmp_path):
    run(SCRIPT, small, wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    (origin,) = small.glob("lib/*/site-packages/cpu_ops-*.dist-info/direct_url.json")
    assert ("vcs_info" in json.loads(origin.read_text())) == (source == "git")
    assert_serves(small, tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("small")  # With `make install`, it puts all that this test installs in uv's cache.
def test_without_a_cpu_torch_it_says_so_and_installs_the_ordinary_wheel(wheel, tmp_path):
    environment, constraints = tmp_path / "ordinary", tmp_path / "constraints.txt"
    constraints.write_text("torch!=2.13.0+cpu,!=2.14.0+cpu\n")
    no_cpu_torch = {"PIP_CONSTRAINT": str(constraints), "UV_CONSTRAINT": str(constraints), "UV_OFFLINE": "1"}
    result = run(SCRIPT, environment, wheel, UV_COMPILE_BYTECODE="0", **no_cpu_torch)
    assert "found no CPU-only torch, so installing the ordinary vllm wheel" in result.stderr
    packages = packages_in(environment)
    assert packages["vllm"] == importlib.metadata.version("vllm")
    assert "pytest" not in packages
    assert run(environment / "bin/cpu-ops", "check", cwd=tmp_path).stdout.endswith(" passed, 0 failed\n")
    shutil.rmtree(environment)
