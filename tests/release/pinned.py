"""The pinned models, and what is observed of each: once by the release, and again by each test."""

import ctypes
import ctypes.util
import dataclasses
import inspect
import platform
import zlib
from pathlib import Path

import numpy as np

import powerinfer2

FOLDER = Path(__file__).parent
CACHE = FOLDER / "cache"
CONTEXT = 128
# More than one KV tile. Every twelfth row of logits is kept.
IDS = np.random.RandomState(2).randint(0, 350, 72).tolist()
ROWS = slice(11, None, 12)
TEXT = "the sky is blue, naïve 世界 🙂\n  aaaaa END."
MESSAGES = [{"role": "system", "content": "END"}, {"role": "user", "content": "the sky <|end|>"}]
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "warm": {"temperature": 1, "seed": 7},
    "filtered": {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "seed": 2**40},
    "penalized": {"temperature": 0, "repetition_penalty": 1.5},
}


@dataclasses.dataclass(frozen=True)
class Source:
    """How a user named a model to the release."""

    name: str
    weights: str
    revision: str | None = None


SOURCES = {
    "dense-q4": Source("example/dense", "q4"),
    "dense-q8": Source("example/dense", "q8", revision="refs/pr/1"),
    "mixture-q4": Source("example/mixture-GGUF/f16/mixture.gguf", "q4"),
    "mixture-q8": Source("example/mixture", "q8"),
    "sparse-q4": Source("example/sparse", "q4"),
    "sparse-q8": Source("example/sparse", "q8"),
}


def arithmetic():
    """Names the rounding of this CPU architecture and libm.

    The kernels agree to the bit on every x86 instruction set, but RoPE and the router call libm.
    """
    libm, results = ctypes.CDLL(ctypes.util.find_library("m")), []
    for function in (libm.sinf, libm.cosf, libm.expf):
        function.restype, function.argtypes = ctypes.c_float, [ctypes.c_float]
        results += [function(step / 64) for step in range(-4096, 4096)]
    return f"{platform.machine()}-{zlib.crc32(np.float32(results).tobytes()):08x}"


def logits(model):
    """A sparse model's stepwise logits go through its predictors, and so differ."""
    return {"batched": model.logits(IDS)[ROWS], "stepwise": model.logits(IDS, stepwise=True)[ROWS]}


def token_ids(model):
    ids = {"text": model.tokenize(TEXT), "spelled": model.detokenize(IDS)}
    return ids | ({"messages": model.tokenize(MESSAGES)} if model.chat_template else {})


def answers(model):
    prompts = {"text": TEXT} | ({"messages": MESSAGES} if model.chat_template else {})
    found = {}
    for kind, prompt in prompts.items():
        for sampling, options in SAMPLINGS.items():
            model.reset()
            (answer,) = model.sample(prompt, 1, max_tokens=16, **options)
            found[f"{kind}, {sampling}"] = [answer.text, answer.tokens, answer.finish_reason]
    return found


def signatures():
    """The parameters of each public function, method and record, and how each may be passed."""
    callables = {}
    for name in powerinfer2.__all__:
        value = getattr(powerinfer2, name)
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            callables[name] = value
        if value in (powerinfer2.Model, powerinfer2.Plan):
            methods = inspect.getmembers(value, inspect.isroutine)
            callables |= {f"{name}.{key}": method for key, method in methods if key[0] != "_"}

    def names(function, kind):
        parameters = inspect.signature(function).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind == kind]

    return {
        name: {
            "positional": names(function, inspect.Parameter.POSITIONAL_OR_KEYWORD),
            "keyword": names(function, inspect.Parameter.KEYWORD_ONLY),
        }
        for name, function in callables.items()
    }
