"""Runs Python in a process of its own, so that its memory is never the model's."""

import sys


def run(code: str, *arguments: str, text: str = "", seconds: float) -> str | None:
    """What `code` prints, given `text` on stdin. `None` if it could not be run, or failed."""
    import subprocess

    # A frozen application's executable is the application.
    if not sys.executable or getattr(sys, "frozen", False):
        return None
    folders = ascii([folder for folder in sys.path if folder and isinstance(folder, str)])
    program = f"import sys; sys.path[:] = {folders}\n{code}"
    command = [sys.executable, "-I", "-S", "-c", program, *arguments]
    try:
        done = subprocess.run(
            command, input=text.encode(), capture_output=True, timeout=seconds, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace")
