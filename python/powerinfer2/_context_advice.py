"""Offers `kv="q8"` where memory has shortened the context."""

import contextlib
from collections.abc import Iterator

from ._results import Runtime
from .errors import ContextError

_OFFER = '; `kv="q8"` halves the memory that each token of context takes'


def q8_offer(kv: str, context: int, wanted_context: int) -> str:
    """The clause to end a message about the context with. It is empty where q8 would not help."""
    return _OFFER if kv == "f16" and context < wanted_context else ""


@contextlib.contextmanager
def offering_q8(runtime: Runtime) -> Iterator[None]:
    """Adds the offer to the message of a `ContextError`, unless an inner block has."""
    try:
        yield
    except ContextError as error:
        offer = q8_offer(runtime.kv, runtime.context, runtime.wanted_context)
        error.args = (str(error).removesuffix(offer) + offer, *error.args[1:])
        raise
