"""What a server leaves behind when it is ended or killed, and how it starts from caches and folders in a bad state."""

import shlex
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from cpu_ops._cli.timing import server as real
from tests.vllm_plugin import process
from tests.vllm_plugin.engine import generate, in_engine, some_prompts
from tests.vllm_plugin.test_models import build
from tests.vllm_plugin.worker.test_connectors import FLAGS, SHARING_CORES, complete, greedy_tokens, tokens_of

needs_mounts = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode != 0,
    reason="needs a mount namespace",
)


def after_mounting(*commands):
    """The start of a command that sees these mounts, which no other process does."""
    return ["unshare", "-rm", "sh", "-ec", f'{"; ".join(commands)}; exec "$@"', "sh"]


@pytest.fixture
def model(tmp_path):
    (model := build("qwen3", num_hidden_layers=1)).save_pretrained(tmp_path)
    return model


def survivors(processes, seconds=20):
    alive = psutil.wait_procs(processes, seconds)[1]
    return [x for x in alive if x.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_engine_ends_when_its_server_is_killed(ranks, tmp_path):
    flags = [*FLAGS, "--enforce-eager", f"--tensor-parallel-size={ranks}"]
    with process.serve(tmp_path, flags, tmp_path / "log", SHARING_CORES) as server:
        others = psutil.Process(server.pid).children(recursive=True)
        assert len(others) == (1 if ranks == 1 else 3)
        psutil.Process(server.pid).kill()
        assert survivors(others) == []


@pytest.mark.usefixtures("model")
def test_a_signal_while_it_compiles_ends_it_there_and_then(tmp_path):
    env = {"VLLM_DISABLE_COMPILE_CACHE": "1"}
    with process.serve(tmp_path, FLAGS, tmp_path / "log", env, ready="Compiling the model") as server:
        front = psutil.Process(server.pid)
        engines = [x for x in front.children() if "resource_tracker" not in str(x.cmdline())]
        front.send_signal(signal.SIGTERM)
        assert survivors([front, *engines]) == []
    log = server.log.read_text()
    assert "Stopped by a signal" in log
    assert "Warming up done" not in log
    assert "Traceback" not in log


@needs_mounts
def test_two_ranks_start_in_dockers_shared_memory_and_leave_no_sockets(model, tmp_path_factory, tmp_path):
    temporary, prompt = tmp_path_factory.mktemp("t"), torch.randint(3, 256, (40,)).tolist()
    mounts = after_mounting("mount -t tmpfs -o size=64m none /dev/shm", f"mount --bind {temporary} /mnt")
    flags, env = [*FLAGS, "--enforce-eager", "--tensor-parallel-size=2"], SHARING_CORES | {"TMPDIR": "/mnt"}
    with real.serve(
        str(tmp_path), flags, tmp_path / "log", f"exec {shlex.join(mounts)} {real.OUR_VLLM}", env
    ) as server:
        assert tokens_of(complete(server, prompt)) == greedy_tokens(model, prompt)
        assert any(x.is_socket() for x in temporary.rglob("*"))
    assert [x for x in temporary.rglob("*") if not x.is_dir()] == []


def only_lscpu(folder):
    (programs := folder / "bin").mkdir()
    (programs / "lscpu").symlink_to(shutil.which("lscpu"))
    return str(programs)


@pytest.mark.usefixtures("model")
@pytest.mark.skipif(sys.platform != "linux", reason="its libraries are ELF files")
def test_a_warm_cache_that_has_cut_libraries_or_no_compiler_or_is_read_only(tmp_path):
    cache, prompts = tmp_path / "cache", some_prompts()
    how = {"env": {"VLLM_CACHE_ROOT": str(cache)}, "dtype": "float32", "compilation_config": {}}
    expected = in_engine(generate, tmp_path, prompts, **how).steps
    libraries = list(cache.rglob("*.so"))
    assert libraries
    for library, size in zip(libraries, [4096, 0, 20, *[8192] * len(libraries)], strict=False):
        library.write_bytes(library.read_bytes()[:size])
    assert in_engine(generate, tmp_path, prompts, **how).steps == expected

    # As in a new container: the model is elsewhere, and there is no compiler.
    elsewhere = shutil.copytree(tmp_path, tmp_path / "copy", ignore=shutil.ignore_patterns("cache", "copy"))
    result = in_engine(generate, elsewhere, prompts, **how | {"env": how["env"] | {"PATH": only_lscpu(tmp_path)}})
    assert result.steps == expected
    assert "Compiling" not in result.log

    if not needs_mounts.args[0]:
        launcher = after_mounting(f"mount --bind -o ro {cache} {cache}")
        result = in_engine(generate, tmp_path, prompts, launcher=launcher, **how)
        assert result.steps == expected
        assert "Directly load AOT compilation" in result.log
        assert f"{cache} is read-only" in result.log


@needs_mounts
@pytest.mark.slow
@pytest.mark.usefixtures("model")
def test_a_full_temporary_folder_is_named(tmp_path):
    launcher, env = after_mounting("mount -t tmpfs -o size=256k none /mnt"), {"TMPDIR": "/mnt"}
    log = in_engine(generate, tmp_path, some_prompts(), launcher=launcher, env=env).log
    assert "cpu-ops has no space left in /mnt; free some, or move it with TMPDIR" in log
