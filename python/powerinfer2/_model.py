"""A loaded model."""

import contextlib
import math
import os
import warnings
import weakref
from array import array
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from . import _answers, _arguments, _core, _options, _starting
from ._answers import Chunks
from ._calls import CallsInProgress
from ._cancellation import Cancellation, flag_of
from ._ceiling import Ceiling
from ._chat import Message, Rendering
from ._context_advice import offering_q8, q8_offer
from ._model_file import ModelFile, marking_damage
from ._options import CheckedOptions, Options
from ._planning.loading import Planned
from ._planning.plan import Plan
from ._prompts import Prompt, PromptEncoder, PromptLike, is_conversation
from ._results import Chunk, Generation, Logprob, PredictorAudit, Runtime, Token
from .errors import ArgumentError, CancelledError, PowerInferError, PowerInferWarning, StateError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# The engine holds a few copies of the prompt and the options of every request that it has been
# given. So `batch` gives it a group at a time, of at most so many requests and about so many bytes.
_GROUP_REQUESTS = 128
_GROUP_BYTES = 2 << 20
_COPIES = 4
_TOKEN_ID_BYTES = 4


class Model:
    """A loaded model. Get one from `load`. Calls from several threads join one running batch."""

    path: Path
    """The `.pi2` file."""
    plan: Plan
    """What it was loaded with. The predicted speeds are for `plan.memory`, so they do not hold
    while a resize has `runtime.memory` elsewhere."""
    chat_template: str | None
    """The Jinja source that `chat` renders."""
    vocabulary_size: int
    """Token ids run from 0 to one less than this."""

    def __init__(self, files: Sequence[ModelFile], engine: _core.Engine, planned: Planned) -> None:
        """`files` are the model's, and then any draft's."""
        info, plan = engine.info, planned.plan
        self.path, self.plan = files[0].path, plan
        self.chat_template, self.vocabulary_size = info.chat_template, info.vocabulary
        self._ceiling = Ceiling(engine, planned)
        self._at_load = self._ceiling.runtime()
        self._files, self._engine, self._process = files, engine, os.getpid()
        self._calls = CallsInProgress()
        run_file = planned.run_file
        add_run = partial(run_file.add, plan, engine.pace_meter()) if run_file else lambda: None
        # This runs once: when it is called, when the model is collected, or when the script ends.
        self._remember_speed: Callable[[], None] = weakref.finalize(self, add_run)
        self._encoder_if_open: PromptEncoder | None = PromptEncoder(
            engine.tokenizer(), info, self._at_load
        )
        for notice in _notices(self.path, planned, info):
            warnings.warn(notice, PowerInferWarning, stacklevel=4)

    @property
    def runtime(self) -> Runtime:
        """The memory, context, threads, kernels and reader that it runs with now."""
        return self._ceiling.runtime()

    @property
    def tool_format(self) -> str | None:
        """The dialect of its tool calls. `None` if it has none that is known."""
        with self._encoder.workspace:
            found = self._encoder.chat.tool_format
        return found.dialect.name if found else None

    @property
    def can_think(self) -> bool:
        """Whether its chat template has a place for reasoning."""
        return self._encoder.chat.thinking is not None

    def generate(
        self, prompt: str | Sequence[int] | Prompt, **options: Unpack[Options]
    ) -> Generation:
        """Continues `prompt`, which is text or token ids."""
        if is_conversation(prompt):
            if prompt:
                raise _arguments.wrong_type("prompt", "a string or a list of token ids", prompt)
            prompt = Prompt([])
        return self.sample(prompt, 1, **options)[0]

    def chat(self, messages: Sequence[Message], **options: Unpack[Options]) -> Generation:
        """Replies to `messages`, through the model's chat template."""
        if not is_conversation(messages):
            raise _arguments.wrong_type("messages", "a list of messages", messages)
        return self.sample(messages, 1, **options)[0]

    def sample(
        self, prompt_or_messages: PromptLike, n: int, **options: Unpack[Options]
    ) -> list[Generation]:
        """`n` answers, which share the prompt and each read of the weights.

        Outside fast mode, each is what one call would give with `seed` plus its index.
        """
        with self._calls.counted():
            return _answers.gather(self.stream(prompt_or_messages, n=n, **options))

    def batch(
        self, prompts_or_conversations: Iterable[PromptLike], **options: Unpack[Options]
    ) -> list[Generation]:
        """An answer to each prompt, in order. They share each read of the weights.

        Predictors and fast mode aside, each is what one call with these options would give. All
        the prompts are checked before any is computed.
        """
        checked = _options.checked(options)
        with self._calls.counted():
            given = list(_items("prompts_or_conversations", prompts_or_conversations))
            # Keeping the tokens from this check would take memory in proportion to the whole batch.
            for _ in self._encode_each(given, checked):
                pass
            groups = _groups(self._encode_each(given, checked), checked)
            return [answer for group in groups for answer in self._answer_group(group, checked)]

    def stream(
        self, prompt_or_messages: PromptLike, *, n: int = 1, **options: Unpack[Options]
    ) -> Chunks:
        """Yields a chunk for each token of `n` answers. Arguments are checked before the first.

        Closing the stream, or dropping it, stops the work.
        """
        checked = _options.checked(options)
        prompt = self._encoder.prompt(prompt_or_messages, checked.rendering())
        return self._start([prompt], _arguments.integer("n", n, 1), checked)

    def astream(
        self, prompt_or_messages: PromptLike, *, n: int = 1, **options: Unpack[Options]
    ) -> AsyncGenerator[Chunk, None]:
        """`stream` for `async for`. Cancelling the task, or leaving the loop, stops the work.

        All the work is done on another thread, so a wrong argument raises at the first chunk.
        """

        def start(cancellation: Cancellation) -> Chunks:
            linked: Options = {**options, "cancellation": cancellation}
            return self.stream(prompt_or_messages, n=n, **linked)

        given = _options.checked({"cancellation": options.get("cancellation")})
        return _answers.from_a_thread(start, given.cancellation)

    def score(
        self,
        prompt: PromptLike,
        continuations: Iterable[str | Sequence[int]],
        *,
        cancellation: Cancellation | None = None,
    ) -> list[float]:
        """The summed natural log-probability of each continuation. The prompt is computed once.

        A continuation's text is encoded by itself, with no BOS and no added space, so no token
        spans the boundary. Put the space between two words in the continuation: `" Paris"`.
        """
        flag = flag_of(_options.checked({"cancellation": cancellation}).cancellation)
        prompt_ids = self._encoder.prompt(prompt, Rendering()).ids
        continuation_ids = [
            self._encoder.continuation(f"continuations[{index}]", continuation)
            for index, continuation in enumerate(_items("continuations", continuations))
        ]
        with self._calls.counted(), self._advising():
            scores = self._engine.score(prompt_ids, continuation_ids, flag)
        if scores is None:
            raise CancelledError("`score` was cancelled before it had finished")
        return scores

    def prompt_logprobs(
        self, prompt: PromptLike, *, top: int = 0, cancellation: Cancellation | None = None
    ) -> list[Logprob]:
        """One for each token of the prompt but the first, with the `top` likeliest in its place.

        The prompt is computed from its start, and other calls wait meanwhile.
        """
        given = _options.checked({"cancellation": cancellation}).cancellation
        flag, top = flag_of(given) or _core.Cancellation(), _arguments.integer("top", top)
        ids = self._encoder.prompt(prompt, Rendering()).ids
        with self._calls.counted(), self._advising():
            found = self._engine.likelihoods(ids, top, flag)
        if found is None:
            raise CancelledError("`prompt_logprobs` was cancelled before it had finished")
        return [Logprob(id_, own.logprob, own.top) for id_, own in zip(ids[1:], found, strict=True)]

    def encode_prompt(
        self,
        prompt_or_messages: PromptLike,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        opening: str = "",
        think: bool | None = None,
        continue_final_message: bool | None = None,
    ) -> Prompt:
        """The tokens that `stream` would compute. It raises `ContextError` if they do not fit.

        For the reply to make calls, give `stream` the same `tools` beside the result.

        Args:
            opening: Text that the reply to the messages is taken to have begun with. It is not
                part of the answer, and it may spell control tokens.
        """
        checked = _options.checked(
            {
                "tools": tools,
                "chat_template_kwargs": chat_template_kwargs,
                "think": think,
                "continue_final_message": continue_final_message,
            }
        )
        rendering = checked.rendering(_arguments.text("opening", opening))
        return self._encoder.prompt(prompt_or_messages, rendering)

    def tokenize(self, text: str | Sequence[Message]) -> list[int]:
        """The ids that `generate` would use, BOS included, or those that `chat` would."""
        if isinstance(text, list | tuple):
            return self._encoder.chat.encode(text, Rendering(), None).ids
        return self._encoder.tokenizer.encode(_arguments.text("text", text), None, None)

    def detokenize(self, ids: Iterable[int]) -> str:
        """The text of `ids`, control tokens included."""
        return self._encoder.tokenizer.decode(_arguments.token_ids(ids, self.vocabulary_size))

    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 that a token stands for, which may be a part of a character."""
        checked = _arguments.integer("token", token, 0, self.vocabulary_size - 1)
        return self._encoder.tokenizer.token_bytes(checked)

    def added_tokens(self) -> list[Token]:
        """The tokens that are matched whole in a text, such as `<|im_end|>`, by rising id."""
        return list(self._encoder.chat.added_tokens)

    def logits(self, ids: Iterable[int], *, stepwise: bool = False) -> "NDArray[np.float32]":
        """One row for each token, from an empty context.

        `stepwise` feeds the tokens singly, through the decode path.
        """
        import numpy as np  # Generating does without its memory and its threads.

        checked = _arguments.token_ids(ids, self.vocabulary_size)
        with self._advising():
            rows = self._engine.logits(checked, bool(stepwise))
        return np.frombuffer(rows, np.float32).reshape(len(checked), self.vocabulary_size)

    def perplexity(self, ids: Iterable[int], *, stepwise: bool = False) -> float:
        """The perplexity of all but the first token, from an empty context. It keeps no logits."""
        checked = _arguments.token_ids(ids, self.vocabulary_size)
        if len(checked) < 2:
            raise ArgumentError(f"`ids` has {len(checked)} tokens, but needs at least 2")
        with self._advising():
            mean = self._engine.surprisal(checked, bool(stepwise)) / (len(checked) - 1)
        return math.inf if mean > 700 else math.exp(mean)

    def audit_predictors(self, ids: Iterable[int]) -> PredictorAudit:
        """Computes every gate for `ids`, and checks the predictors' picks against what fired."""
        checked = _arguments.token_ids(ids, self.vocabulary_size)
        if not checked:
            raise ArgumentError("`ids` is empty, but needs at least 1 token")
        with self._advising():
            audit = self._engine.audit(checked)
        return PredictorAudit(recall=audit.recall, density=audit.density)

    def take_trace(self) -> str:
        """The reads and the compute since the last call, as the JSON of a Chrome trace."""
        if (trace := self._engine.take_trace()) is None:
            raise ArgumentError("this model records no trace; load it with `trace=True`")
        return trace

    def resize(self, memory: int | str | None) -> None:
        """Moves the memory ceiling. Outside fast mode, no answer changes; nor does the context.

        It waits for the running pass, and any thread can call it while answers stream. A ceiling
        that is too small raises `BudgetError`, and changes nothing.

        Args:
            memory: As for `load`: bytes or a text such as `"400MiB"`, which covers `reserve` too.
                With `None`, the ceiling follows what the system can spare from now on.
        """
        checked = None if memory is None else _arguments.size("memory", memory)
        with marking_damage(self._files):
            self._ceiling.move(checked)

    def reset(self) -> None:
        """Forgets the finished conversations in memory, which later calls could have reused."""
        self._engine.reset()

    def close(self) -> None:
        """Frees the memory, the threads and the file. It can be called again.

        It first lets other threads finish the whole answers and scores that they have asked for.
        An unfinished stream then raises `StateError`.
        """
        if os.getpid() == self._process and self._encoder_if_open is not None:
            if calls := self._calls.of_other_threads():
                # A signal handler that holds up a pass would wait for ever, so it is refused here.
                self._engine.wait_for_pass()
            for ended in calls:
                ended.wait()
            self._engine.close()
            self._remember_speed()
        self._encoder_if_open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "" if self._encoder_if_open else ", closed"
        return f"<powerinfer2.Model {str(self.path)!r}{state}>"

    @property
    def _encoder(self) -> PromptEncoder:
        if (encoder := self._encoder_if_open) is None:
            raise StateError("the model is closed; load it again")
        return encoder

    @contextlib.contextmanager
    def _advising(self) -> Iterator[None]:
        """Adds the way out to errors about a damaged file, or about a context that has shrunk."""
        with marking_damage(self._files), offering_q8(self._at_load):
            yield

    def _encode_each(self, batch: Sequence[object], options: CheckedOptions) -> Iterator[Prompt]:
        for index, given in enumerate(batch):
            try:
                prompt = self._encoder.prompt(given, options.rendering())
                if not prompt.ids:
                    raise ArgumentError("a prompt is empty; give each at least one token")
            except (PowerInferError, TypeError) as error:
                error.add_note(f"This is about the batch's prompt at index {index}.")
                raise
            yield replace(prompt, ids=array("I", prompt.ids))  # 4 bytes a token, not 40.

    def _answer_group(self, prompts: list[Prompt], options: CheckedOptions) -> list[Generation]:
        """Answers that outgrow their schema's memory together are computed again in two halves."""
        chunks = self._start(prompts, 1, options)
        try:
            return _answers.gather(chunks)
        except ArgumentError:
            if not (options.has_value or options.tools) or len(prompts) == 1:
                raise
        halves = prompts[: len(prompts) // 2], prompts[len(prompts) // 2 :]
        return [answer for half in halves for answer in self._answer_group(half, options)]

    def _start(self, prompts: Sequence[Prompt], n: int, options: CheckedOptions) -> Chunks:
        """Has the engine check `n` answers to each prompt. Reading the chunks computes them."""
        encoder = self._encoder
        # The workspace is for compiling a grammar, and for probing the template.
        with encoder.workspace, offering_q8(self._at_load):
            started = _starting.start(self._engine, encoder.chat, prompts, n, options)
        return _answers.chunks_of(started.answers, started.expected, self._files)


def _items(name: str, value: object) -> Iterable[object]:
    """Refuses a single string, whose characters would each be taken for an item."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise _arguments.wrong_type(name, "a list", value)
    return value


def _groups(prompts: Iterable[Prompt], options: CheckedOptions) -> Iterator[list[Prompt]]:
    texts = (options.json_schema or "", options.regex or "", str(options.tools), *options.stop)
    option_bytes = sum(len(text.encode()) for text in texts)
    group: list[Prompt] = []
    size = 0
    for prompt in prompts:
        group.append(prompt)
        size += _COPIES * (_TOKEN_ID_BYTES * len(prompt.ids) + option_bytes)
        if len(group) == _GROUP_REQUESTS or size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _notices(path: Path, planned: Planned, info: _core.ModelInfo) -> Iterator[str]:
    """The ways in which a model does not run as it was asked to."""
    plan = planned.plan
    if plan.context < planned.wanted_context:
        yield (
            f"the context is {plan.context} tokens, because {planned.wanted_context} "
            f"do not fit in {plan.memory >> 20} MiB"
            f"{q8_offer(plan.kv, plan.context, planned.wanted_context)}"
        )
    if not info.direct_io:
        yield (
            f"{path.parent} has no working direct I/O, so reading from it is slower or, "
            "if it is a tmpfs, the whole file takes RAM"
        )
    if plan.gpu and plan.gpu.is_empty:
        yield (
            f"{plan.gpu.adapter} is not used: nothing that fits in "
            f"{_arguments.spell_size(plan.gpu.memory)} there would repay a synchronization"
        )
    elif plan.gpu and plan.gpu.kind == "software":
        yield (f"{plan.gpu.adapter} is a software adapter: it is far slower than the CPU alone")
