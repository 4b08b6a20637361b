"""A loaded model."""

import io
import math
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from . import _arguments, _core, _options
from ._chat import ChatFormat, Message
from ._model_file import ModelFile, marking_damage
from ._options import Options
from ._planning.loading import Planned
from ._planning.plan import Plan
from ._results import Chunk, Generation, Logprob, PredictorAudit, Runtime, Stats
from .errors import ArgumentError, ContextError, PowerInferWarning, StateError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_JUDGED_CHARACTERS = 1 << 19


class Model:
    """A loaded model. Get one from `load`. Calls from several threads take turns."""

    path: Path
    """The `.pi2` file."""
    plan: Plan
    """How it runs, and how fast that should be."""
    runtime: Runtime
    """The memory, context, threads, kernels and reader that it runs with."""
    chat_template: str | None
    """The Jinja source that `chat` renders."""

    def __init__(self, files: Sequence[ModelFile], engine: _core.Engine, planned: Planned) -> None:
        """`files` are the model's, and then any draft's."""
        facts, plan, wanted_context = engine.info, planned.plan, planned.wanted_context
        self.path, self.plan, self._files = files[0].path, plan, files
        self.chat_template = facts.chat_template
        self.runtime = Runtime(
            memory=plan.memory,
            context=plan.context,
            threads=plan.decode_threads,
            kernels=facts.kernels,
            reader=facts.reader,
            direct_io=facts.direct_io,
        )
        tokenizer = engine.tokenizer()
        chat = ChatFormat(tokenizer, self.chat_template, facts.named_tokens)
        self._engine = engine
        self._text: tuple[_core.Tokenizer, ChatFormat] | None = (tokenizer, chat)
        self._vocabulary = facts.vocabulary
        self._reserved = planned.reserved
        self._process = os.getpid()
        self._lock = threading.RLock()

        if plan.context < wanted_context:
            _notify(
                f"the context is {plan.context} tokens, because {wanted_context} "
                f"do not fit in {plan.memory >> 20} MiB"
            )
        if not facts.direct_io:
            _notify(
                f"{self.path.parent} has no working direct I/O, so reading from it is slower or, "
                "if it is a tmpfs, the whole file takes RAM"
            )
        if plan.gpu and plan.gpu.is_empty:
            _notify(
                f"{plan.gpu.adapter} is not used: nothing that fits in "
                f"{_arguments.spell_size(plan.gpu.memory)} there would repay a synchronization"
            )
        elif plan.gpu and plan.gpu.kind == "software":
            _notify(
                f"{plan.gpu.adapter} is a software adapter: it is far slower than the CPU alone"
            )

    def generate(self, prompt: str, **options: Unpack[Options]) -> Generation:
        """Continues `prompt`."""
        return self.sample(_arguments.text("prompt", prompt), 1, **options)[0]

    def chat(self, messages: Sequence[Message], **options: Unpack[Options]) -> Generation:
        """Replies to `messages`, through the model's chat template."""
        if isinstance(messages, str):
            raise _arguments.wrong_type("messages", "a list of messages", messages)
        return self.sample(messages, 1, **options)[0]

    def sample(
        self, prompt_or_messages: str | Sequence[Message], n: int, **options: Unpack[Options]
    ) -> list[Generation]:
        """`n` answers, which share the prompt and each read of the weights.

        Outside fast mode, each is what one call would give with `seed` plus its index.
        """
        stream = self.stream(prompt_or_messages, n=n, **options)
        answers = [_Answer() for _ in range(n)]
        with self._turn():
            for chunk in stream:
                answers[chunk.index].add(chunk)
        return [answer.whole() for answer in answers]

    def stream(
        self, prompt_or_messages: str | Sequence[Message], *, n: int = 1, **options: Unpack[Options]
    ) -> Iterator[Chunk]:
        """Yields a chunk for each token of `n` answers. Arguments are checked before the first."""
        checked = _options.checked(options)
        ids = self._encode(prompt_or_messages, checked, self.runtime.context)
        return self._start(ids, checked, n, is_reply=not isinstance(prompt_or_messages, str))

    def tokenize(self, text: str | Sequence[Message]) -> list[int]:
        """The ids that `generate` would use, BOS included, or those that `chat` would."""
        if not isinstance(text, list | tuple):
            _arguments.text("text", text)
        return self._encode(text, _options.checked({}), None)

    def detokenize(self, ids: Iterable[int]) -> str:
        """The text of `ids`, control tokens included."""
        return self._open_text()[0].decode(_arguments.token_ids(ids, self._vocabulary))

    def logits(self, ids: Iterable[int], *, stepwise: bool = False) -> "NDArray[np.float32]":
        """One row for each token, from an empty context.

        `stepwise` feeds the tokens singly, through the decode path.
        """
        import numpy as np  # Generating does without its memory and its threads.

        checked = _arguments.token_ids(ids, self._vocabulary)
        with self._turn(), marking_damage(self._files):
            rows = self._engine.logits(checked, bool(stepwise))
        return np.frombuffer(rows, np.float32).reshape(len(checked), self._vocabulary)

    def perplexity(self, ids: Iterable[int], *, stepwise: bool = False) -> float:
        """The perplexity of all but the first token, from an empty context. It keeps no logits."""
        checked = _arguments.token_ids(ids, self._vocabulary)
        if len(checked) < 2:
            raise ArgumentError(f"`ids` has {len(checked)} tokens, but needs at least 2")
        with self._turn(), marking_damage(self._files):
            mean = self._engine.surprisal(checked, bool(stepwise)) / (len(checked) - 1)
        return math.inf if mean > 700 else math.exp(mean)

    def audit_predictors(self, ids: Iterable[int]) -> PredictorAudit:
        """Computes every gate for `ids`, and checks the predictors' picks against what fired."""
        checked = _arguments.token_ids(ids, self._vocabulary)
        if not checked:
            raise ArgumentError("`ids` is empty, but needs at least 1 token")
        with self._turn(), marking_damage(self._files):
            counts = self._engine.audit(checked)
        return PredictorAudit(counts.recall, counts.density)

    def take_trace(self) -> str:
        """The reads and the compute since the last call, as the JSON of a Chrome trace."""
        with self._turn():
            if (trace := self._engine.take_trace()) is None:
                raise ArgumentError("this model records no trace; load it with `trace=True`")
        return trace

    def reset(self) -> None:
        """Forgets the prompt prefix that the next call could have reused."""
        with self._turn():
            self._engine.reset()

    def close(self) -> None:
        """Frees the memory, the threads and the file. It can be called again."""
        if os.getpid() == self._process:
            with self._lock:
                self._engine.close()
        self._text = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<powerinfer2.Model {str(self.path)!r}{'' if self._text else ', closed'}>"

    def _open_text(self) -> tuple[_core.Tokenizer, ChatFormat]:
        if (text := self._text) is None:
            raise StateError("the model is closed; load it again")
        return text

    def _turn(self) -> "threading.RLock":
        # In a forked child the lock may be held by a thread that no longer exists.
        if os.getpid() != self._process:
            raise StateError("a model does not survive fork; load it in the child")
        return self._lock

    def _encode(
        self,
        prompt: str | Sequence[Message],
        options: dict[str, Any],
        context: int | None,
        opening: str = "",
    ) -> list[int]:
        tokenizer, chat = self._open_text()
        variables = options["chat_template_kwargs"] or {}
        variables = variables | ({"tools": options["tools"]} if options["tools"] else {})
        if not isinstance(prompt, str):
            return chat.encode(prompt, variables, context, opening)
        if variables:
            raise ArgumentError("`tools` and `chat_template_kwargs` need messages, not a prompt")
        return _encode_text(tokenizer, _arguments.text("prompt", prompt), context)

    def _start(
        self,
        ids: list[int],
        options: dict[str, Any],
        n: int,
        *,
        is_reply: bool,
        cancellation: _core.Cancellation | None = None,
    ) -> Iterator[Chunk]:
        sampling = {k: v for k, v in options.items() if k not in ("tools", "chat_template_kwargs")}
        request = _core.Request(
            prompt=ids,
            n=_arguments.integer("n", n, 1),
            starts_text=is_reply,
            stop_tokens=self._open_text()[1].turn_ends,
            **sampling,
        )
        return self._steps(self._engine.start([request], cancellation), n)

    def _steps(self, answers: _core.Answers, unfinished: int) -> Iterator[Chunk]:
        while unfinished:
            with marking_damage(self._files):
                if (step := answers.next()) is None:
                    return
            tokens = [] if step.token is None else [step.token]
            scores = [] if step.logprob is None else [Logprob(tokens[0], step.logprob, step.top)]
            stats = Stats(*(getattr(step.stats, name) for name in Stats.__slots__))
            unfinished -= step.finish_reason is not None
            yield Chunk(step.text, tokens, step.finish_reason, stats, step.index, scores)


class _Answer:
    """Gathers chunks. Keeping them all would take ten times the memory."""

    def __init__(self) -> None:
        self._text = io.StringIO(newline="")
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []

    def add(self, chunk: Chunk) -> None:
        self._text.write(chunk.text)
        self._tokens += chunk.tokens
        self._logprobs += chunk.logprobs
        self._last = chunk

    def whole(self) -> Generation:
        reason, stats = self._last.finish_reason or "length", self._last.stats
        return Generation(self._text.getvalue(), self._tokens, reason, stats, self._logprobs)


def _encode_text(tokenizer: _core.Tokenizer, text: str, context: int | None) -> list[int]:
    """The engine needs a copy of text that is not ASCII, so a long one is judged by its start."""
    if context is not None and len(text) > _JUDGED_CHARACTERS and not text.isascii():
        try:
            tokenizer.encode(text[:_JUDGED_CHARACTERS], None, 2 * context)
        except ContextError as error:
            tokens = error.tokens * len(text) // _JUDGED_CHARACTERS
            raise ContextError(
                f"the input has about {tokens} tokens, but the context holds {context}; shorten "
                "it, or load the model with a larger `context`",
                tokens,
                context,
            ) from None
    return tokenizer.encode(text, None, context)


def _notify(message: str) -> None:
    warnings.warn(message, PowerInferWarning, stacklevel=5)
