"""The exceptions. Each message names the cause and the way out."""


class PowerInferError(Exception):
    """The base of all the other errors. A wrong type raises a plain `TypeError` instead."""

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class ArgumentError(PowerInferError, ValueError):
    """An argument has a wrong value."""


class BudgetError(ArgumentError):
    """The memory is too little. `minimum` is the number of bytes that would do."""

    def __init__(self, message: str, minimum: int) -> None:
        super().__init__(message, minimum)
        self.minimum = minimum


class PlanError(ArgumentError):
    """No plan meets the limits, or a plan is damaged or was made for something else."""


class ContextError(ArgumentError):
    """An input of `tokens` tokens does not fit a context of `context`."""

    def __init__(self, message: str, tokens: int, context: int) -> None:
        super().__init__(message, tokens, context)
        self.tokens = tokens
        self.context = context


class TemplateError(ArgumentError):
    """The model has no chat template, or its template refuses the messages."""


class CheckpointError(PowerInferError, ValueError):
    """A checkpoint is missing, incomplete or damaged."""


class UnsupportedModelError(CheckpointError):
    """A checkpoint needs something that powerinfer2 does not have."""


class ModelFileError(PowerInferError, ValueError):
    """A `.pi2` file is damaged, or is not one."""


class DownloadError(PowerInferError):
    """A checkpoint could not be fetched from the hub."""


class StorageError(PowerInferError):
    """A file could not be read or written."""


class GpuError(PowerInferError):
    """There is no usable GPU, or it is out of memory, or it was lost."""


class StateError(PowerInferError):
    """The model is closed, or belongs to the parent of a forked process."""


class CancelledError(PowerInferError):
    """A call that has no partial result to give was ended by its `Cancellation`."""


class InternalError(PowerInferError):
    """A bug in powerinfer2. The model that raised it is closed."""


class PowerInferWarning(UserWarning):
    """The model runs, but not quite as it was asked to."""


def context_overflow(size: str, tokens: int, context: int) -> ContextError:
    """For an input that is refused before the engine sees it. `size` is as in "about 9 tokens"."""
    return ContextError(
        f"the input has {size}, but the context holds {context}; shorten it, or load the model "
        "with a larger `context`",
        tokens,
        context,
    )
