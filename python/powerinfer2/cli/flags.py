"""The flags that several commands share. They mirror the arguments of `load`."""

import argparse

from .. import Model, load
from .._cache_names import WEIGHTS
from .._planning.limits import BUNDLE_READS, MODES, READERS

_ARGUMENTS_OF_LOAD = (
    *("weights", "revision", "memory", "gpu_memory", "context", "threads", "mode", "draft"),
    *("reader", "kernels", "bundle_reads", "plan", "speculate"),
    *("prompt_cache", "prompt_cache_size"),
)


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help="a hub id, perhaps with a tag such as :Q4_K_M, a checkpoint folder, a GGUF or .pi2 "
        "file, or a name from `list`",
    )
    parser.add_argument(
        "--weights",
        choices=WEIGHTS,
        default="auto",
        help="precision to convert to; auto keeps a quantized source's values, and is otherwise q4",
    )
    parser.add_argument("--revision", help="branch, tag or commit on the hub")


def add_limits(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    group = parser.add_argument_group("loading")
    group.add_argument("--memory", metavar="SIZE", help="memory ceiling, such as 400MiB")
    group.add_argument("--gpu-memory", metavar="SIZE", help="GPU memory for the hottest neurons")
    group.add_argument("--context", type=int, metavar="N", help="most tokens in a sequence")
    group.add_argument("--threads", type=int, metavar="N", help="compute threads")
    group.add_argument("--mode", choices=MODES, default="auto", help="what may be skipped")
    group.add_argument("--draft", metavar="MODEL", help="a small model that guesses ahead")
    group.add_argument("--reader", choices=READERS, default="auto", help="how to read from flash")
    group.add_argument("--kernels", default="auto", metavar="NAME", help="instruction set")
    group.add_argument(
        "--bundle-reads", choices=("auto", *BUNDLE_READS), default="auto", help="for sparse models"
    )


def add_loading(parser: argparse.ArgumentParser) -> None:
    add_limits(parser)
    parser.add_argument("--plan", metavar="FILE", help="a saved plan to follow")
    parser.add_argument(
        "--prompt-cache", metavar="FOLDER", help="keep computed prompts there, for later runs"
    )
    parser.add_argument(
        "--prompt-cache-size", default="2GiB", metavar="SIZE", help="that folder's limit (2GiB)"
    )
    parser.add_argument(
        "--speculate",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="check guesses at the next tokens, where that saves time",
    )


def load_model(flags: argparse.Namespace, *, trace: bool = False, reserve: int = 0) -> Model:
    """Up to `reserve` bytes of the ceiling are left to the caller, if the model can spare them."""
    arguments = {name: getattr(flags, name) for name in _ARGUMENTS_OF_LOAD}
    return load(flags.model, trace=trace, reserve=reserve, **arguments)
