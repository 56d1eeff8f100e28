"""Runs a function or `vllm serve` in a process of its own, since vLLM changes torch and the environment for good.

Importing vLLM takes longer than most tests do, so the processes are forked from a server that has imported it once.
They in turn fork their engines and ranks, which vLLM would spawn.
"""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from cpu_ops._cli.timing import server

_ENGINE_IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
_PRELOAD = "tests.vllm_plugin.preload"

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([_PRELOAD])


def become_fork_server():
    """Makes this process the one that imports vLLM and is forked, which saves importing torch a second time."""
    global _forks
    importlib.import_module(_PRELOAD)
    _forks = multiprocessing.get_context("fork")


class Result(SimpleNamespace):
    def __getattr__(self, name):
        raise AssertionError(f"the process gave no {name}:\n{self.log[-6000:]}")


def in_process(job, *arguments, env=None, afresh=False, launcher=()):
    """Calls `job(*arguments)`, which returns a dict. The result has its entries, and the process's output as `log`.

    With `afresh` or a `launcher` command it is no fork, so that `env` and the launcher also apply to its imports.
    """
    environment = os.environ | server.LOOPBACK_ONLY | _ENGINE_IN_PROCESS | (env or {})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "job").write_bytes(pickle.dumps((job, arguments)))
        (folder / "result").write_bytes(pickle.dumps({}))
        if afresh or launcher:
            command = [*launcher, sys.executable, "-m", __name__, folder]
            with (folder / "log").open("w") as log:
                subprocess.run(command, stdout=log, stderr=log, env=environment, cwd=Path(__file__).parents[2])
        else:
            _fork(_run, folder, folder / "log", environment).join()
        return Result(
            log=(folder / "log").read_text(errors="replace"), **pickle.loads((folder / "result").read_bytes())
        )


def serve(model, flags, log, env=None, ready=server.VLLM_IS_READY):
    """As `cpu_ops._cli.timing.server.serve`, which is for what only the real command and its real processes show."""

    def start(address):
        environment = os.environ | server.LOOPBACK_ONLY | (env or {})
        return _fork(_run_vllm, ["serve", str(model), *flags, *address], log, environment).pid

    return server.watch(start, ready, log)


@contextlib.contextmanager
def running(arguments, log, env):
    """Runs a `vllm` command that has no address, for the length of a `with` block."""
    process = _fork(_run_vllm, arguments, log, os.environ | server.LOOPBACK_ONLY | env)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def _fork(function, argument, log, environment):
    log.write_text("")
    process = _forks.Process(target=_run_in_fork, args=(function, argument, log, environment))
    process.start()
    return process


def _run_in_fork(function, argument, log, environment):
    from vllm import envs

    from cpu_ops._runtime import forks

    forks.trust_openmp()  # The fork server has started no threads, so the ops can run as in any other process.
    for name in sys.modules[_PRELOAD].INHERITED - environment.keys():
        os.environ.pop(name, None)
    os.environ.update(environment)
    envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    function(argument)


def _run_vllm(arguments):
    from vllm.entrypoints.cli.main import main

    os.setsid()
    sys.argv = ["vllm", *arguments]
    try:
        main()
    except (Exception, KeyboardInterrupt):
        sys.excepthook(*sys.exc_info())  # As Python does at the end of a program, and multiprocessing does not.


def _run(folder):
    job, arguments = pickle.loads((folder / "job").read_bytes())
    (folder / "result").write_bytes(pickle.dumps(job(*arguments)))


if __name__ == "__main__":
    _run(Path(sys.argv[1]))
