"""Calls us before the HTTP server's routes are made, and once it listens. Apply it with platform/front_end.py.

vLLM's plugins for routes would do, but it loads none that VLLM_PLUGINS does not name, and runs them too late to
change the server's flags.
Way out: the platform is told of both events.
"""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch

SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"


def _preparing(stock: Callable[..., Any], front_end: Any) -> Callable[..., Any]:
    async def build_and_serve(engine: Any, address: str, sock: Any, args: Any, *rest: Any, **options: Any) -> Any:
        await front_end.prepare(engine, args)
        return await stock(engine, address, sock, args, *rest, **options)

    return build_and_serve


def _announcing(stock: Callable[..., Any], front_end: Any) -> Callable[..., Any]:
    async def startup(server: Any, *args: Any, **kwargs: Any) -> None:
        await stock(server, *args, **kwargs)
        if server.started:
            await front_end.announce(server.config.app.state)

    return startup


PATCH = Patch(
    {
        "vllm.entrypoints.launchers.api_server.entry:build_and_serve": _preparing,
        "vllm.entrypoints.launchers.launcher:NoSignalServer.startup": _announcing,
    }
)
