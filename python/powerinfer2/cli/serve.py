"""Serve a model through OpenAI's and Anthropic's APIs, and a chat page."""

import argparse
import os
import sys
from functools import partial
from typing import TYPE_CHECKING

from .. import ArgumentError, Model, _arguments, spare_memory
from . import flags
from .screen import notify

if TYPE_CHECKING:
    from .._server.allowance import Allowance
    from .._server.app import Settings
    from .._server.requests import Served

# The engine runs no more sequences at once.
_MOST_PARALLEL = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_loading(parser)
    group = parser.add_argument_group("serving")
    group.add_argument("--host", default="127.0.0.1", help="0.0.0.0 lets other devices connect")
    group.add_argument("--port", type=int, default=8000, help="0 takes any free port")
    group.add_argument(
        "--api-key",
        metavar="KEY",
        help="clients must send it (default: POWERINFER2_API_KEY, or none)",
    )
    for flag, metavar, meaning in (
        ("--allow-origin", "ORIGIN", "a web page's origin that may call it; repeatable"),
        ("--allow-host", "NAME", "another name that it may be reached by; repeatable"),
    ):
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=meaning)
    group.add_argument("--name", help="the model's id in the API (default: its name)")
    group.add_argument("--max-body", default="1MiB", metavar="SIZE", help="the largest request")
    group.add_argument(
        "--parallel", type=int, default=8, metavar="N", help="most requests that run together"
    )
    group.add_argument(
        "--max-queue", type=int, default=16, metavar="N", help="how many more may wait"
    )
    group.add_argument(
        "--request-memory",
        metavar="SIZE",
        help="the ceiling's share for requests and replies (default: about a sixteenth)",
    )
    group.add_argument(
        "--client-timeout",
        type=int,
        default=60,
        metavar="SECONDS",
        help="how long to wait for a body, or for a client to read",
    )
    group.add_argument("--quiet", action="store_true", help="log no line for each request")
    flags.add_sampling(parser, "The defaults for requests that do not set them.")


def main(arguments: argparse.Namespace) -> None:
    # The server is imported first, so that the model's automatic ceiling leaves room for it.
    from .._server import access, process
    from .._server.app import Application, Settings

    if arguments.api_key == "":
        raise ArgumentError("`--api-key` is empty; give a key, or leave it out")
    api_key = arguments.api_key or os.environ.get("POWERINFER2_API_KEY")
    port = _arguments.integer("port", arguments.port, 0, 65535)
    with process.listen(arguments.host, port) as listener:
        host, port = listener.getsockname()[:2]
        is_on_loopback = access.is_this_device(host)
        origins = frozenset(map(access.allowed_origin, arguments.allow_origin))
        hosts = frozenset([*map(access.allowed_host, arguments.allow_host), arguments.host.lower()])
        settings = Settings(
            name=arguments.name or flags.model_name(arguments),
            access=access.Access(api_key, is_on_loopback, origins, hosts),
            max_body=_arguments.size("max_body", arguments.max_body),
            parallel=_arguments.integer("parallel", arguments.parallel, 1, _MOST_PARALLEL),
            max_queue=_arguments.integer("max_queue", arguments.max_queue),
            client_timeout=_arguments.integer("client_timeout", arguments.client_timeout, 1),
            logs_requests=not arguments.quiet,
        )
        model, allowance = _load(arguments, settings)
        with model:
            application = Application(model, _served(model, arguments), settings, allowance)
            if not (api_key or is_on_loopback):
                notify("anyone on the network can use it; see --api-key")
            address = f"[{host}]" if ":" in host else host
            page = f"http://{address}:{port}/"
            greeting = f"Serving {settings.name} at {page}v1, with a chat page at {page}"
            greet = partial(print, greeting, file=sys.stderr, flush=True)
            process.serve(application, listener, greet, on_stop=model.close)


def _served(model: Model, arguments: argparse.Namespace) -> "Served":
    from .._server.requests import Served

    options = flags.sampling_options(arguments)
    think = options.pop("think", None)
    # A flag that is out of range is refused now, and not in every request. Nothing is computed.
    model.stream([0], **options).close()
    return Served(model.tool_format is not None, options, think)


def _load(arguments: argparse.Namespace, settings: "Settings") -> tuple[Model, "Allowance"]:
    """Divides the ceiling between the model and the server."""
    from .._server.allowance import LIBRARY_BYTES, Allowance, default_reserve, unused_bytes

    # The automatic ceiling has already left out the libraries. A plan's memory is the model's.
    ceiling, libraries = spare_memory(), 0
    if arguments.memory is not None and arguments.plan is None:
        given = _arguments.size("memory", arguments.memory)
        ceiling, libraries = min(given, ceiling or given), LIBRARY_BYTES
    if arguments.request_memory is None:
        wanted = default_reserve(ceiling, (settings.max_queue + 1) * settings.max_body)
    else:
        wanted = _arguments.size("request_memory", arguments.request_memory)

    model = flags.load_model(arguments, reserve=libraries + wanted)
    total = model.runtime.reserved - libraries
    if total < 0:
        excess = _arguments.spell_size(-total, up=True)
        notify(f"the model needs nearly all of `memory`, so the server takes {excess} beyond it")
    most_requests = settings.parallel + settings.max_queue
    ample = Allowance.ample(settings.max_body, most_requests, model.runtime.context)
    if arguments.request_memory is None:
        total = min(total + unused_bytes(model, ceiling), ample.total)
    elif total < wanted:
        spared = _arguments.spell_size(max(total, 0))
        notify(f"the model can spare only {spared} of the `--request-memory`")
    return model, Allowance.of(total, ample)
