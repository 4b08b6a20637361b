"""Answer a prompt, or chat."""

import argparse
import sys
from typing import cast

from .. import ArgumentError, Message, Options, Stats
from .._text_files import read_text
from . import flags
from .chat import Chat
from .screen import notify, say, write

_OPTIONS = (
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "seed",
    "stop",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_loading(parser)
    parser.add_argument("prompt", nargs="?", help="if left out: piped input, or else a chat")
    framing = parser.add_mutually_exclusive_group()
    framing.add_argument("--system", metavar="TEXT", help="a system message")
    framing.add_argument("--raw", action="store_true", help="continue the text, with no template")
    group = parser.add_argument_group("sampling", "The checkpoint gives the defaults.")
    group.add_argument("--max-tokens", type=int, metavar="N", help="longest answer")
    group.add_argument("--temperature", type=float, metavar="T", help="0 is greedy")
    group.add_argument("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    group.add_argument("--top-p", type=float, metavar="P", help="keep this much probability")
    group.add_argument("--min-p", type=float, metavar="P", help="least odds against the likeliest")
    group.add_argument("--repetition-penalty", type=float, metavar="R", help="1 is none")
    group.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    group.add_argument(
        "--stop", action="append", metavar="TEXT", help="ends the answer; repeatable"
    )
    group.add_argument(
        "--json-schema", metavar="JSON|FILE", help="a schema that answers must match"
    )


def main(arguments: argparse.Namespace) -> None:
    options = cast(Options, {name: getattr(arguments, name) for name in _OPTIONS})
    if (schema := arguments.json_schema) is not None:
        options["json_schema"] = schema if schema.lstrip().startswith("{") else read_text(schema)
    text = arguments.prompt
    if text is None and sys.stdin.isatty():
        with flags.load_model(arguments) as model:
            Chat(model, arguments.system, options, raw=arguments.raw).run()
        return
    if text in (None, "-") and not (text := read_text("-")):
        raise ArgumentError("give a prompt after the model, or pipe one in")

    with flags.load_model(arguments) as model:
        prompt: str | list[Message] = text
        if arguments.system is not None:
            prompt = [{"role": "system", "content": arguments.system}, _user(text)]
        elif model.chat_template and not arguments.raw:
            prompt = [_user(text)]
        for chunk in model.stream(prompt, **options):
            write(chunk.text + "\n" * bool(chunk.finish_reason))
        stats, context = chunk.stats, model.runtime.context
        if (
            chunk.finish_reason == "length"
            and stats.prompt_tokens + stats.generated_tokens == context
        ):
            notify(f"the context of {context} tokens is full")
        say(_summary(stats))


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _summary(stats: Stats) -> str:
    parts = [
        f"prompt {stats.prompt_tokens} tokens at {stats.prefill_tokens_per_second:.1f} tok/s",
        f"answer {stats.generated_tokens} tokens at {stats.decode_tokens_per_second:.1f} tok/s",
    ]
    if stats.flash_bytes:
        parts.append(f"{stats.flash_bytes >> 20} MiB from flash, {stats.cache_hit_rate:.0%} hits")
    if stats.gpu_share:
        parts.append(f"{stats.gpu_share:.0%} of the firings on the GPU")
    if stats.guessed_tokens:
        parts.append(f"{stats.accepted_tokens} of {stats.guessed_tokens} guesses right")
    return "; ".join(parts)
