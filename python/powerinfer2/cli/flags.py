"""The flags that several commands share. They mirror `load`'s arguments, and the options."""

import argparse
from typing import Any, NamedTuple, cast

from .. import Model, Options, _sources, load
from .._cache_names import WEIGHTS
from .._planning.limits import BUNDLE_READS, KV_PRECISIONS, MODES, READERS

_ARGUMENTS_OF_LOAD = (
    *("weights", "revision", "memory", "gpu_memory", "context", "threads", "mode", "draft"),
    *("reader", "kernels", "bundle_reads", "plan", "speculate"),
    *("prompt_cache", "prompt_cache_size", "kv"),
)
_SAMPLING_OPTIONS = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("presence_penalty", "frequency_penalty", "seed", "stop", "think"),
)


def add_source(parser: argparse.ArgumentParser, default_weights: str | None = None) -> None:
    """Without `default_weights`, the command takes whichever conversion exists."""
    default = default_weights or "the conversion that exists, or else auto"
    parser.add_argument(
        "model",
        help="a hub id, perhaps with a tag such as :Q4_K_M, a checkpoint folder, a GGUF or .pi2 "
        "file, or a name from `list`",
    )
    parser.add_argument(
        "--weights",
        choices=WEIGHTS,
        default=default_weights,
        help="precision to convert to; auto keeps a quantized source's values, and is otherwise "
        f"q4 (default: {default})",
    )
    add_revision(parser)


def add_revision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="branch, tag or commit on the hub (default: main)")


def add_drop_shards(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--drop-shards", action="store_true", help="delete each download once it is converted"
    )


def add_limits(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    add_source(parser)
    group = parser.add_argument_group("loading")
    add = group.add_argument
    add(
        "--memory",
        metavar="SIZE",
        help="memory ceiling, such as 400MiB (default: it follows what the system can spare)",
    )
    add("--gpu-memory", metavar="SIZE", help="GPU memory for the hottest neurons (default: no GPU)")
    add(
        "--context",
        type=int,
        metavar="N",
        help="most tokens in a prompt and its answer (default: 4096, if model and memory allow)",
    )
    add(
        "--kv",
        choices=KV_PRECISIONS,
        help="precision of the KV cache; q8 about halves the memory per token, and is lossy "
        "(default: f16)",
    )
    add("--threads", type=int, metavar="N", help="compute threads (default: the planner chooses)")
    add(
        "--mode",
        choices=MODES,
        default="auto",
        help="exact skips nothing, auto uses a sparse model's predictors, and fast also prefers "
        "experts that are in memory",
    )
    add("--draft", metavar="MODEL", help="a small model that guesses ahead (default: none)")
    add("--reader", choices=READERS, default="auto", help="how to read from flash")
    add("--kernels", default="auto", metavar="NAME", help="instruction set, such as avx2")
    add(
        "--bundle-reads",
        choices=("auto", *BUNDLE_READS),
        default="auto",
        help="how a sparse model reads its predicted neurons",
    )
    return group


def add_loading(parser: argparse.ArgumentParser) -> None:
    add = add_limits(parser).add_argument
    add("--plan", metavar="FILE", help="a saved plan to follow (default: the fastest plan)")
    add(
        "--prompt-cache",
        metavar="FOLDER",
        help="keep computed prompts there, for later runs (default: none)",
    )
    add("--prompt-cache-size", default="2GiB", metavar="SIZE", help="that folder's limit")
    add(
        "--speculate",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="check guesses at the next tokens, where that saves time (default: on)",
    )


def load_model(flags: argparse.Namespace, *, trace: bool = False, reserve: int = 0) -> Model:
    """Up to `reserve` bytes of the ceiling are left to the caller, if the model can spare them."""
    arguments = {name: getattr(flags, name) for name in _ARGUMENTS_OF_LOAD}
    return load(flags.model, trace=trace, reserve=reserve, **arguments)


def model_name(flags: argparse.Namespace) -> str:
    """What to call the model in front of the user, or of a client."""
    return _sources.name_of(flags.model)


def add_sampling(parser: argparse.ArgumentParser, description: str | None = None) -> None:
    """The flags that `sampling_options` reads. `description` heads them in `--help`."""
    add = parser.add_argument_group("sampling", description).add_argument
    add(
        "--max-tokens",
        type=int,
        metavar="N",
        help="longest answer (default: the model's own, or else what the context holds)",
    )
    for flag, kind, metavar, meaning, fallback in (
        ("--temperature", float, "T", "0 always takes the likeliest token", "0"),
        ("--top-k", int, "K", "keep the K likeliest tokens", "all"),
        ("--top-p", float, "P", "keep the likeliest tokens that add up to P", "1"),
        ("--min-p", float, "P", "drop tokens under P times the likeliest one", "0"),
        ("--repetition-penalty", float, "R", "over 1 discourages tokens that have come", "1"),
    ):
        explained = f"{meaning} (default: the model's own, or else {fallback})"
        add(flag, type=kind, metavar=metavar, help=explained)
    for flag, meaning in (
        ("--presence-penalty", "subtracted from the logit of each token in the answer so far"),
        ("--frequency-penalty", "subtracted once for each time that a token is in the answer"),
    ):
        add(flag, type=float, metavar="P", help=f"-2 to 2, {meaning} (default: 0)")
    add(
        "--logit-bias",
        type=_token_bias,
        action="append",
        metavar="ID=BIAS",
        help="add -100 to 100 to a token's logit; -100 bans it; repeatable (default: none)",
    )
    add("--seed", type=int, metavar="N", help="makes sampling repeatable (default: a random one)")
    add(
        "--stop",
        action="append",
        metavar="TEXT",
        help="end the answer before this text; repeatable (default: none)",
    )
    add(
        "--think",
        action=argparse.BooleanOptionalAction,
        help="whether a reasoning model reasons before it answers (default: as its template says)",
    )


def sampling_options(flags: argparse.Namespace) -> Options:
    """Only the options whose flags were given. The model checks their ranges."""
    options: dict[str, Any] = {name: getattr(flags, name) for name in _SAMPLING_OPTIONS}
    options["logit_bias"] = dict(flags.logit_bias) if flags.logit_bias else None
    return cast(Options, {name: value for name, value in options.items() if value is not None})


class _TokenBias(NamedTuple):
    token: int
    bias: float


def _token_bias(spelled: str) -> _TokenBias:
    token, _, bias = spelled.partition("=")
    try:
        return _TokenBias(int(token), float(bias))
    except ValueError:
        advice = "give a token id and its bias, such as 15043=-100"
        raise argparse.ArgumentTypeError(f"{spelled!r} is not ID=BIAS; {advice}") from None
