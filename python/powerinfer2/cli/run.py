"""Answer a prompt, or chat."""

import argparse
import sys

from .. import ArgumentError, Message, Stats
from .._text_files import read_text
from . import flags, prompts
from .chat import Chat
from .screen import notify, say, write

_UNREAD_INPUT = "the piped text is not read; add `--file -` to put it before the prompt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_loading(parser)
    parser.add_argument("prompt", nargs="?", help="if left out: piped input, or else a chat")
    parser.add_argument(
        "--file",
        action="append",
        default=[],
        metavar="F",
        help="a text file to put before the prompt, or - for piped input; repeatable",
    )
    framing = parser.add_mutually_exclusive_group()
    framing.add_argument("--system", metavar="TEXT", help="a system message")
    framing.add_argument("--raw", action="store_true", help="continue the text, with no template")
    flags.add_sampling(parser)
    parser.add_argument(
        "--json-schema", metavar="JSON|FILE", help="a schema that answers must match"
    )


def main(arguments: argparse.Namespace) -> None:
    options = flags.sampling_options(arguments)
    if (schema := arguments.json_schema) is not None:
        options["json_schema"] = schema if schema.lstrip().startswith("{") else read_text(schema)
    if arguments.prompt is None and not arguments.file and sys.stdin.isatty():
        with flags.load_model(arguments) as model:
            Chat(model, arguments.system, options, raw=arguments.raw).run()
        return
    files, typed_text = list(arguments.file), arguments.prompt
    if typed_text == "-" or (typed_text is None and not files):
        files, typed_text = [*files, "-"], None
    if [*files, schema].count("-") > 1:
        raise ArgumentError("piped input can be read only once; give `-` in one place")
    pieces = prompts.open_parts(files, typed_text)
    ignores_stdin = "-" not in (*files, schema)

    with flags.load_model(arguments) as model:
        text = prompts.take_within_context(model, pieces)
        if has_noticed := ignores_stdin and prompts.is_input_waiting():
            notify(_UNREAD_INPUT)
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
        # A slow program may have written to the pipe only meanwhile.
        if ignores_stdin and not has_noticed and prompts.is_input_waiting():
            notify(_UNREAD_INPUT)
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
