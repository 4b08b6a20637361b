"""Answer a prompt, or chat."""

import argparse
import sys

from .. import ArgumentError, Chunk, Model, Options, Stats, _cache
from . import answer_flags, flags, prompts
from .chat import Chat, ask_for_result
from .conversation import Conversation, opened
from .dialogue import Dialogue
from .replies import ReplyPrinter, ReplyStyle
from .screen import notify, say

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
    framing.add_argument("--system", metavar="TEXT", help="a system message (default: none)")
    framing.add_argument("--raw", action="store_true", help="continue the text, with no template")
    parser.add_argument(
        "--conversation",
        metavar="NAME",
        help="save the conversation under this name, and resume it if it exists "
        "(default: nothing is saved)",
    )
    parser.add_argument(
        "--continue-final-message",
        action="store_true",
        help="in place of a prompt: go on with the last answer of the --conversation",
    )
    parser.add_argument(
        "--hide-reasoning", action="store_true", help="print only what follows the reasoning"
    )
    flags.add_sampling(parser)
    answer_flags.add_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    _refuse_contradictions(arguments)
    has_prompt = arguments.prompt is not None or bool(arguments.file)
    is_chat = not (has_prompt or arguments.continue_final_message) and sys.stdin.isatty()
    files, typed_text = list(arguments.file), arguments.prompt
    if typed_text == "-" or not (has_prompt or is_chat or arguments.continue_final_message):
        files, typed_text = [*files, "-"], None
    stdin_uses = [*files, arguments.json_schema, arguments.tools].count("-")
    if stdin_uses > 1:
        raise ArgumentError("piped input can be read only once; give `-` in one place")
    constraints = answer_flags.options(arguments)
    options = flags.sampling_options(arguments) | constraints
    style = ReplyStyle(
        hides_reasoning=arguments.hide_reasoning,
        is_structured=bool(constraints),
        wraps_content=is_chat,
    )
    pieces = prompts.open_parts(files, typed_text) if files or has_prompt else None
    if arguments.conversation is not None and arguments.prompt_cache is None:
        arguments.prompt_cache = _cache.folder() / "prompts"  # Resuming then computes little.

    with opened(arguments.conversation) as conversation, flags.load_model(arguments) as model:
        if arguments.system is not None:
            conversation.system = arguments.system
        is_plain = conversation.system is None and conversation.name is None
        raw = is_plain and (arguments.raw or not model.chat_template)
        if options.get("tools") and model.chat_template and model.tool_format is None:
            notify("this model's tool calls cannot be parsed, so any will be printed as text")
        if is_chat:
            Chat(model, conversation, options, style, raw=raw).run(flags.model_name(arguments))
            return
        text = None if pieces is None else prompts.take_within_context(model, pieces)
        if has_noticed := not stdin_uses and prompts.is_input_waiting():
            notify(_UNREAD_INPUT)
        with ReplyPrinter(style) as printer:
            _answer(model, None if raw else conversation, text, options, printer)
        # A slow program may have written to the pipe only meanwhile.
        if not stdin_uses and not has_noticed and prompts.is_input_waiting():
            notify(_UNREAD_INPUT)
        if printer.last_chunk:
            _report(printer.last_chunk, model.runtime.context)
        if conversation.name is not None:
            ask_for_result(conversation)


def _refuse_contradictions(arguments: argparse.Namespace) -> None:
    if arguments.raw and arguments.conversation is not None:
        raise ArgumentError("`--raw` has no conversation to save; leave out it or `--conversation`")
    if arguments.continue_final_message:
        if arguments.conversation is None:
            raise ArgumentError("`--continue-final-message` needs a `--conversation` to continue")
        if arguments.prompt is not None or arguments.file:
            raise ArgumentError("`--continue-final-message` takes no prompt; leave out one of them")


def _answer(
    model: Model,
    conversation: Conversation | None,
    text: str | None,
    options: Options,
    printer: ReplyPrinter,
) -> None:
    """Without a `conversation`, `text` is continued. Without a `text`, the last answer is."""
    if conversation is None:
        for chunk in model.stream(text or "", **options):
            printer.write(chunk)
    elif text is None:
        Dialogue(model, conversation, options).continue_answer(printer)
    else:
        Dialogue(model, conversation, options).send(text, printer)


def _report(last: Chunk, context: int) -> None:
    stats = last.stats
    if last.finish_reason == "length" and stats.prompt_tokens + stats.generated_tokens == context:
        notify(f"the context of {context} tokens is full")
    say(_summary(stats))


def _summary(stats: Stats) -> str:
    parts = [
        f"prompt {stats.prompt_tokens} tokens at {stats.prefill_tokens_per_second:.1f} tok/s",
        f"answer {stats.generated_tokens} tokens at {stats.decode_tokens_per_second:.1f} tok/s",
    ]
    if stats.reused_tokens:
        parts.append(f"{stats.reused_tokens} prompt tokens reused")
    if stats.flash_bytes:
        parts.append(f"{stats.flash_bytes >> 20} MiB from flash, {stats.cache_hit_rate:.0%} hits")
    if stats.gpu_share:
        parts.append(f"{stats.gpu_share:.0%} of the firings on the GPU")
    if stats.guessed_tokens:
        parts.append(f"{stats.accepted_tokens} of {stats.guessed_tokens} guesses right")
    return "; ".join(parts)
