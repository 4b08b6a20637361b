"""`load`: from a source and some limits to a model that is ready to run."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from . import _arguments, _core, _sources
from ._cache_names import WEIGHTS, Weights
from ._model import Model
from ._model_file import open_repairing
from ._planning import loading
from ._planning.limits import Limits, Mode, checked_limits
from ._planning.plan import BundleReads, Plan
from ._planning.request import converted_draft
from ._results import KvPrecision
from .errors import ArgumentError


def load(
    source: _sources.Source,
    *,
    memory: int | str | None = None,
    reserve: int | str = 0,
    context: int | None = None,
    kv: KvPrecision | None = None,
    threads: int | None = None,
    mode: Mode = "auto",
    weights: Weights | None = "auto",
    draft: _sources.Source | None = None,
    speculate: bool = True,
    plan: Plan | _arguments.PathLike | None = None,
    gpu_memory: int | str | None = None,
    prompt_cache: _arguments.PathLike | None = None,
    prompt_cache_size: int | str = "2GiB",
    revision: str | None = None,
    reader: Literal["auto", "io_uring", "aio", "pread"] = "auto",
    kernels: str = "auto",
    bundle_reads: Literal["auto"] | BundleReads = "auto",
    trace: bool = False,
) -> Model:
    """Loads a `.pi2` file, or a hub id, checkpoint folder or GGUF file, which is converted once.

    A name that `powerinfer2 list` prints stands for its file. `owner/name:Q4_K_M` names one of a
    repository's GGUF files.

    Args:
        memory: A ceiling on all that the model adds to the process, in bytes or as `"400MiB"`.
            By default, what the system and any cgroup can spare: the model then shrinks when
            other programs need the memory, and grows again afterwards. See `Model.resize`.
        reserve: A part of that ceiling to leave to the caller, as far as the model can do without
            it. `Runtime.reserved` says how much that came to.
        context: The most tokens in a prompt and its answer together. By default 4096, or less if
            the model or the memory allows no more.
        kv: The KV cache's precision. `"q8"` about halves the memory of each token, and changes
            the logits a little. By default `"f16"`, unless `plan` has the other.
        threads: Compute threads. By default, the planner chooses.
        mode: `"exact"` skips nothing that could change the result. `"auto"` may also use a
            model's activation predictors. `"fast"` also prefers experts that are in memory.
        weights: The precision to convert to. `"auto"` keeps the values of a source that is already
            quantized, and gives any other `"q4"`. `None` takes whichever conversion the cache
            folder has, and is otherwise `"auto"`. A `.pi2` file keeps its own.
        draft: A small model with the same tokens, which guesses ahead. It comes out of `memory`.
        speculate: Whether to check guesses, from the draft or from the text so far, where that
            saves time. Outside fast mode, it never changes an answer.
        plan: A plan, or its file, to follow. It sets `memory`, `context`, `kv`, `threads`,
            `gpu_memory` and `bundle_reads`, and `weights` if that is `"auto"` or `None`. By
            default, the fastest within those is made once and remembered.
        gpu_memory: How much of the GPU's memory to fill with the neurons that fire most. It does
            not come out of `memory`. By default, no GPU is used.
        prompt_cache: A folder that keeps computed prompts for later processes. By default, none.
        prompt_cache_size: The most that the folder may hold, in bytes or as `"2GiB"`.
        revision: A branch, tag or commit on the hub.
        reader: How to read from flash.
        kernels: The instruction set, such as `"avx2"`.
        bundle_reads: How a sparse model reads its predicted neurons. By default, as planned.
        trace: Record reads and compute, for `Model.take_trace`.
    """
    limits = checked_limits(
        memory=memory,
        context=context,
        kv=kv,
        threads=threads,
        mode=mode,
        reader=reader,
        kernels=kernels,
        bundle_reads=bundle_reads,
        trace=trace,
        gpu_memory=gpu_memory,
    )
    cache_folder = None if prompt_cache is None else _arguments.path("prompt_cache", prompt_cache)
    return load_within(
        source,
        replace(limits, reserve=_arguments.size("reserve", reserve)),
        weights=weights,
        revision=revision,
        draft=draft,
        speculate=speculate,
        plan=plan,
        prompt_cache=cache_folder,
        prompt_cache_bytes=_arguments.size("prompt_cache_size", prompt_cache_size),
    )


def load_within(
    source: _sources.Source,
    limits: Limits,
    *,
    weights: str | None,
    revision: str | None,
    draft: _sources.Source | None,
    speculate: bool,
    plan: Plan | _arguments.PathLike | None,
    prompt_cache: Path | None,
    prompt_cache_bytes: int,
) -> Model:
    """`load`, with its limits already checked."""
    if limits.gpu_memory:
        _core.find_gpu()  # Before a conversion, which can take long.
    given = None if plan is None else loading.given_plan(plan, limits)
    if draft is not None and not speculate:
        raise ArgumentError("a `draft` is of no use with `speculate=False`; leave out one of them")
    ceiling = limits.memory if given is None else given.memory
    draft_weights = weights
    if given is not None and weights in ("auto", None):
        weights, draft_weights = _weights_in(given.weights), _weights_in(given.draft or "")
    draft_file = converted_draft(draft, draft_weights, ceiling)
    file = _sources.converted(source, weights, revision, ceiling)

    def start() -> tuple[_core.Engine, loading.Planned]:
        draft_path = draft_file.path if draft_file else None
        planned = loading.plan_for(file.path, replace(limits, draft=draft_path), given)
        options = _core.LoadOptions(
            plan=planned.plan,
            lacks_request_room=given is not None and not given.includes_request_room,
            headroom=planned.headroom,
            automatic=planned.automatic,
            mode=limits.mode,
            speculate=bool(speculate),
            draft=draft_path,
            prompt_cache=prompt_cache,
            prompt_cache_bytes=prompt_cache_bytes,
            usage_file=planned.usage_file,
            reader=limits.reader,
            kernels=limits.kernels,
            trace=limits.trace,
        )
        return _core.Engine(file.path, options), planned

    files = [file, draft_file] if draft_file else [file]
    return Model(files, *open_repairing(files, start))


def _weights_in(label: str) -> str:
    """The precision that ends a plan's `weights` or `draft`, as in `owner/name in q4`."""
    last_word = label.rpartition(" ")[2]
    return last_word if last_word in WEIGHTS else "auto"
