"""Progress bars and remarks for long work, on stderr."""

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, NoReturn

from ._printing import printable, unguarded

if TYPE_CHECKING:
    from tqdm import tqdm

_SHARE = "{l_bar}{bar}| {elapsed}<{remaining}"
_BYTES = "{desc}: {n_fmt}/{total_fmt} {percentage:.0f}% {remaining} {rate_fmt} |{bar}|"
_COUNT = "{desc}: {n_fmt} in {elapsed}"


def announce(remark: str) -> None:
    if sys.stderr is not None:
        # On a terminal, it takes the place of any bar, which is then drawn again below.
        start = "\r\x1b[K" if unguarded(sys.stderr).isatty() else ""
        print(start + printable(remark), file=unguarded(sys.stderr), flush=True)


class ProgressBar(ExitStack):
    """Appears at the first report, so that work that is skipped shows nothing.

    On a terminal, a download's bar that opens below another is erased when it ends.
    """

    def __init__(self, label: str, *, in_bytes: bool = False, hidden: bool = False) -> None:
        super().__init__()
        self._label, self._in_bytes, self._hidden = label, in_bytes, hidden
        self._bar: tqdm[NoReturn] | None = None

    def __call__(self, done: int, total: int) -> None:
        """`total` may change. It is 0 if it is not known."""
        if sys.stderr is None or self._hidden:
            return
        if self._bar is None:
            self._bar = self.enter_context(self._open(done, total))
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    def _open(self, done: int, total: int) -> "tqdm[NoReturn]":
        from tqdm import tqdm

        stream = unguarded(sys.stderr)
        return tqdm(
            desc=printable(self._label),
            initial=done,
            total=total,
            file=stream,
            dynamic_ncols=stream.isatty(),
            bar_format=_BYTES if self._in_bytes else _SHARE if total else _COUNT,
            unit="B",
            unit_scale=self._in_bytes,
            unit_divisor=1024,
            mininterval=0.1 if stream.isatty() else 5,
            leave=None if self._in_bytes else True,
            # Stacking bars moves the cursor, and a log is to get no escape sequence.
            position=None if stream.isatty() else 0,
        )
