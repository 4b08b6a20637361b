"""The `powerinfer2` command. Text goes to stdout; progress and statistics go to stderr."""

import argparse
import contextlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from .. import PowerInferError, __version__
from .._printing import GuardedStream
from . import bench, convert, models, perplexity, plan, pull, rm, run, serve, show, verify
from .screen import notify

_COMMANDS = {
    "run": run,
    "serve": serve,
    "pull": pull,
    "convert": convert,
    "plan": plan,
    "show": show,
    "bench": bench,
    "perplexity": perplexity,
    "list": models,
    "rm": rm,
    "verify": verify,
}


class _HelpWithDefaults(argparse.HelpFormatter):
    """Adds a flag's default value to its help, unless the help speaks of the default itself."""

    def _get_help_string(self, action: argparse.Action) -> str:
        meaning = action.help or ""
        has_value = action.nargs != 0 and action.default not in (None, [], argparse.SUPPRESS)
        if has_value and "default" not in meaning:
            return f"{meaning} (default: %(default)s)"
        return meaning


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="powerinfer2", description="Runs language models larger than memory, from flash."
    )
    parser.add_argument("--version", action="version", version=f"powerinfer2 {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, formatter_class=_HelpWithDefaults
        )
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    if arguments and arguments[0] in _COMMANDS:
        # Only this way can a flag stand between the model and an optional prompt.
        command_parser: argparse.ArgumentParser = commands.choices[arguments[0]]
        return command_parser.parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    notify(str(message))


def main(arguments: Sequence[str] | None = None) -> int:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # It was closed before the program started.
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    parsed = _parse(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # Names, templates and errors come from files, so everything that is printed is guarded.
    with (
        contextlib.redirect_stdout(GuardedStream(sys.stdout)),
        contextlib.redirect_stderr(GuardedStream(sys.stderr)),
    ):
        return _run(parsed)


def _run(parsed: argparse.Namespace) -> int:
    """Gives the exit status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            parsed.main(parsed)
        sys.stdout.flush()
    except PowerInferError as error:
        notify(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except OSError as error:
        # Python would fail again as it flushed stdout on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 141
        notify(f"error: {error}")
        return 1
    return 0
