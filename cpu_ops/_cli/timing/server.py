"""Runs `vllm serve` on the loopback interface for the length of a `with` block. Benchmarks and tests use it too."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

OUR_VLLM = shlex.quote(str(Path(sys.executable).with_name("vllm")))
LOOPBACK_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
# Random tokens make a model repeat itself, and drafts of that would flatter us.
NO_SPECULATION = {"CPU_OPS_SPECULATE": "off"}
VLLM_IS_READY = "Application startup complete"


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    log: Path
    start_seconds: float

    def open(self, route: str, headers: Mapping[str, str] | None = None, /, **body: Any) -> Any:
        url = f"http://127.0.0.1:{self.port}{route}"
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})})
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600)

    def post(self, route: str, headers: Mapping[str, str] | None = None, /, **body: Any) -> Any:
        with self.open(route, headers, **body) as response:
            return json.load(response)

    def engine_peak_bytes(self) -> int:
        """The peak resident size of the process that holds the model, which is the largest of the server's."""
        root = psutil.Process(self.pid)
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in (root, *root.children(True)))
        return max(int(status.split("VmHWM:")[1].split()[0]) << 10 for status in statuses if "VmHWM:" in status)


def serve(
    model: str,
    arguments: Sequence[str],
    log: Path,
    vllm: str = OUR_VLLM,
    env: Mapping[str, str] | None = None,
    max_start_seconds: float = 1200,
) -> contextlib.AbstractContextManager[Server]:
    """`vllm` is a shell command, so it can activate another environment first."""
    command = f"{vllm} {shlex.join(['serve', model, *arguments])}"
    return run(command, VLLM_IS_READY, log, env, max_start_seconds)


def run(
    command: str, ready: str, log: Path, env: Mapping[str, str] | None = None, max_start_seconds: float = 1200
) -> contextlib.AbstractContextManager[Server]:
    """Gives a server's command its --host and --port, and yields once its output has the words `ready`."""

    def start(address: list[str]) -> int:
        words, environment = (
            ["bash", "-c", " ".join([command, *address])],
            {**os.environ, **LOOPBACK_ONLY, **(env or {})},
        )
        with log.open("w") as output:
            return subprocess.Popen(words, stdout=output, stderr=output, env=environment, start_new_session=True).pid

    return watch(start, ready, log, max_start_seconds)


def _has_ended(process: psutil.Process, seconds: float) -> bool:
    return not psutil.wait_procs([process], seconds)[1]


@contextlib.contextmanager
def watch(
    start: Callable[[list[str]], int], ready: str, log: Path, max_start_seconds: float = 1200
) -> Iterator[Server]:
    """`start` takes the flags for an address, and returns the id of a process that leads a session of its own."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    started = time.monotonic()
    process = psutil.Process(start(["--host", "127.0.0.1", "--port", str(port)]))
    try:
        while ready not in log.read_text(errors="replace"):
            if _has_ended(process, 0.5) or time.monotonic() > started + max_start_seconds:
                raise RuntimeError(f"the server did not start:\n{log.read_text(errors='replace')[-20000:]}")
        time.sleep(0.5)
        yield Server(process.pid, port, log, time.monotonic() - started)
    finally:
        for request in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, request)
                _has_ended(process, 20)
