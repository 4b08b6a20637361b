"""Serve a model through OpenAI's API."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from .. import ArgumentError, _arguments
from . import flags

if TYPE_CHECKING:
    import socket

# Each of these may be sending a body, or reading an answer slowly.
_MAX_CONNECTIONS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_loading(parser)
    group = parser.add_argument_group("serving")
    group.add_argument("--host", default="127.0.0.1", help="by default, only this device")
    group.add_argument("--port", type=int, default=8000, help="8000 by default; 0 takes any")
    group.add_argument("--api-key", metavar="KEY", help="or set POWERINFER2_API_KEY")
    group.add_argument("--name", help="the model's name in the API")
    group.add_argument("--max-body", default="1MiB", metavar="SIZE", help="the largest request")
    group.add_argument(
        "--max-queue", type=int, default=16, metavar="N", help="most requests waiting"
    )


def main(arguments: argparse.Namespace) -> None:
    # These are imported first, so that the model's automatic ceiling leaves room for them.
    import ipaddress

    import uvicorn

    from .._server.app import Server, Settings

    if arguments.api_key == "":
        raise ArgumentError("`--api-key` is empty; give a key, or leave it out")
    named = _arguments.path("model", arguments.model)
    settings = Settings(
        name=arguments.name or (named.resolve().name if named.exists() else arguments.model),
        api_key=arguments.api_key or os.environ.get("POWERINFER2_API_KEY"),
        max_body=_arguments.size("max_body", arguments.max_body),
        max_queue=_arguments.integer("max_queue", arguments.max_queue),
    )
    port = _arguments.integer("port", arguments.port, 0, 65535)
    with _listen(arguments.host, port) as listener, flags.load_model(arguments) as model:
        host, port = listener.getsockname()[:2]
        if not settings.api_key and not ipaddress.ip_address(host).is_loopback:
            print("powerinfer2: anyone on the network can use it; see --api-key", file=sys.stderr)
        server = Server(model, settings)

        class Stopping(uvicorn.Server):
            async def shutdown(self, sockets: "list[socket.socket] | None" = None) -> None:
                """It would wait for every answer in the queue."""
                server.worker.cancel_all()
                await super().shutdown(sockets)

        config = uvicorn.Config(
            server.app,
            log_level="warning",
            limit_concurrency=_MAX_CONNECTIONS + settings.max_queue,
            timeout_graceful_shutdown=2,
            ws="none",
        )
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {settings.name} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
        Stopping(config).run([listener])


def _listen(host: str, port: int) -> "socket.socket":
    """Before the model loads, so that a port which is taken costs no wait."""
    import socket

    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, ValueError, TypeError) as error:
        raise ArgumentError(f"cannot listen on {host}:{port}: {error}; choose another") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
