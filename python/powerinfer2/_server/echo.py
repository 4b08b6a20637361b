"""A prompt as the first steps of its own completion, for `echo`."""

import codecs
from collections.abc import Iterator, Sequence

from .. import Cancellation, Model
from .transcript import Part, Step, unscored


def steps(
    model: Model,
    text: str | None,
    ids: Sequence[int],
    top_logprobs: int | None,
    cancellation: Cancellation,
) -> Iterator[Step]:
    """A step for each token. `text` is the prompt as it was sent, unless it came as ids."""
    pieces = _pieces(model, model.detokenize(ids) if text is None else text, ids)
    if top_logprobs is None:
        return (Step(Part.CONTENT, piece, None, is_last=False) for piece in pieces if piece)
    scores = [unscored(ids[0])]
    if len(ids) > 1:
        scores += model.prompt_logprobs(ids, top=top_logprobs, cancellation=cancellation)
    pairs = zip(pieces, scores, strict=True)
    return (Step(Part.CONTENT, piece, score, is_last=False) for piece, score in pairs)


def _pieces(model: Model, text: str, ids: Sequence[int]) -> Iterator[str]:
    """Cuts `text` into a piece for each token.

    A token that the text does not spell, such as an added BOS, gets an empty piece. The last token
    gets all that is left, so the pieces join to the text whatever the tokenizer has normalized.
    """
    decoder, position = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for token in ids[:-1]:
        spelled = decoder.decode(model.token_bytes(token))
        spellings = (spelled, spelled.removeprefix(" "), "")
        yield (piece := next(piece for piece in spellings if text.startswith(piece, position)))
        position += len(piece)
    yield text[position:]
