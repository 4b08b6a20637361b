"""Runs language models larger than memory, straight from flash.

>>> import powerinfer2
>>> model = powerinfer2.load("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> print(model.generate("The sky is blue because", max_tokens=32))
"""

from ._cancellation import Cancellation
from ._chat import MarkedText, Message
from ._core import __version__
from ._loading import load
from ._memory import spare_memory
from ._model import Model
from ._options import Options
from ._planning.plan import GpuPlacement, Plan
from ._planning.request import make_plan
from ._prompts import Prompt
from ._results import Chunk, Generation, Logprob, PredictorAudit, Runtime, Stats, Token, ToolCall
from ._sources import convert
from .errors import (
    ArgumentError,
    BudgetError,
    CancelledError,
    CheckpointError,
    ContextError,
    DownloadError,
    GpuError,
    InternalError,
    ModelFileError,
    PlanError,
    PowerInferError,
    PowerInferWarning,
    StateError,
    StorageError,
    TemplateError,
    UnsupportedModelError,
)

__all__ = [
    "ArgumentError",
    "BudgetError",
    "Cancellation",
    "CancelledError",
    "CheckpointError",
    "Chunk",
    "ContextError",
    "DownloadError",
    "Generation",
    "GpuError",
    "GpuPlacement",
    "InternalError",
    "Logprob",
    "MarkedText",
    "Message",
    "Model",
    "ModelFileError",
    "Options",
    "Plan",
    "PlanError",
    "PowerInferError",
    "PowerInferWarning",
    "PredictorAudit",
    "Prompt",
    "Runtime",
    "StateError",
    "Stats",
    "StorageError",
    "TemplateError",
    "Token",
    "ToolCall",
    "UnsupportedModelError",
    "__version__",
    "convert",
    "load",
    "make_plan",
    "spare_memory",
]
