"""Runs Python in a process of its own, so that its memory is never the model's."""

import sys
from pathlib import Path


def command(code: str, *arguments: str, isolated: bool = True) -> list[str] | None:
    """Runs `code` with this process's modules. `None` if there is no interpreter to start.

    Unless `isolated`, the child has the site's customizations too, such as its certificates.
    """
    # A frozen application's executable is the application.
    if not sys.executable or getattr(sys, "frozen", False):
        return None
    folders = [folder for folder in sys.path if folder and isinstance(folder, str)]
    folders.append(str(Path(__file__).parents[2]))  # It may have been found in the working folder.
    program = f"import sys; sys.path[:] = {folders!a}\n{code}"
    flags = ["-I", "-S"] if isolated else ["-S"] * sys.flags.no_site
    return [sys.executable, *flags, "-c", program, *arguments]


def run(code: str, *arguments: str, text: str = "", seconds: float) -> str | None:
    """What `code` prints, given `text` on stdin. `None` if it could not be run, or failed."""
    import subprocess

    if (line := command(code, *arguments)) is None:
        return None
    try:
        done = subprocess.run(
            line, input=text.encode(), capture_output=True, timeout=seconds, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace")
