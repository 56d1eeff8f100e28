"""Runs a function in a process of its own, since vLLM changes torch and the environment for good.

Importing vLLM takes longer than most tests do, so the processes are forked from a server that has imported it once.
"""

import importlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from benchmarks.server import LOOPBACK_ONLY

_ENGINE_IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}

_PRELOADED = [
    "vllm.entrypoints.llm",
    "vllm.model_executor.models.transformers",
    "cpu_ops._vllm_plugin.worker",
    "torch._inductor.compile_fx",
]

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(_PRELOADED)


def become_fork_server():
    """Makes this process the one that imports vLLM and is forked, which saves importing torch a second time."""
    global _forks
    for name in _PRELOADED:
        importlib.import_module(name)
    _forks = multiprocessing.get_context("fork")


class Result(SimpleNamespace):
    def __getattr__(self, name):
        raise AssertionError(f"the process gave no {name}:\n{self.log[-6000:]}")


def in_process(job, *arguments, env=None, launcher=()):
    """Calls `job(*arguments)`, which returns a dict. The result has its entries, and the process's output as `log`.

    With `env` or a `launcher` command, the process starts afresh, so that they also apply to its imports.
    """
    environment = os.environ | LOOPBACK_ONLY | _ENGINE_IN_PROCESS | (env or {})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "job").write_bytes(pickle.dumps((job, arguments)))
        (folder / "result").write_bytes(pickle.dumps({}))
        (folder / "log").touch()
        if env or launcher:
            command = [*launcher, sys.executable, "-m", __name__, folder]
            with (folder / "log").open("a") as log:
                subprocess.run(command, stdout=log, stderr=log, env=environment, cwd=Path(__file__).parents[2])
        else:
            process = _forks.Process(target=_run_in_fork, args=(folder, environment))
            process.start()
            process.join()
        return Result(
            log=(folder / "log").read_text(errors="replace"), **pickle.loads((folder / "result").read_bytes())
        )


def _run_in_fork(folder, environment):
    os.environ.update(environment)
    with (folder / "log").open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    _run(folder)


def _run(folder):
    job, arguments = pickle.loads((folder / "job").read_bytes())
    (folder / "result").write_bytes(pickle.dumps(job(*arguments)))


if __name__ == "__main__":
    _run(Path(sys.argv[1]))
