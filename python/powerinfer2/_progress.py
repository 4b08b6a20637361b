"""A progress bar for long work."""

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm


class ProgressBar(ExitStack):
    """Appears on stderr at the first report, so that work that is skipped shows nothing."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self._label = label
        self._bar: tqdm[NoReturn] | None = None

    def __call__(self, done: int, total: int) -> None:
        if sys.stderr is None:
            return
        if self._bar is None:
            from tqdm import tqdm

            layout = "{l_bar}{bar}| {elapsed}<{remaining}"
            period = 0.1 if sys.stderr.isatty() else 5
            self._bar = self.enter_context(
                tqdm(desc=self._label, total=total, bar_format=layout, mininterval=period)
            )
        self._bar.update(done - self._bar.n)
