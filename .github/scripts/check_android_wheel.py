"""Checks that Android wheels will load on a phone: `check_android_wheel.py WHEEL...`."""

import io
import re
import sys
import zipfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

PAGE_BYTES = 16384
SYSTEM_LIBRARIES = {"libc.so", "libdl.so", "libm.so"}


def complaints(wheel: Path) -> list[str]:
    if not (tag := re.search(r"-cp3(\d+)-cp3\1-android_24_arm64_v8a\.whl$", wheel.name)):
        return ["it is not for one Python version on android_24_arm64_v8a"]
    with zipfile.ZipFile(wheel) as archive:
        modules = [archive.read(name) for name in archive.namelist() if name.endswith(".so")]
    if len(modules) != 1:
        return [f"it has {len(modules)} native modules, and not 1"]
    elf, python, found = ELFFile(io.BytesIO(modules[0])), f"libpython3.{tag[1]}.so", []
    if elf["e_machine"] != "EM_AARCH64":
        found.append(f"it is for {elf['e_machine']}")
    if (least := min(load["p_align"] for load in elf.iter_segments("PT_LOAD"))) < PAGE_BYTES:
        found.append(f"a segment is aligned to only {least} bytes")
    dynamic = elf.iter_segments("PT_DYNAMIC")
    needed = {entry.needed for segment in dynamic for entry in segment.iter_tags("DT_NEEDED")}
    # Android's loader does not let a module see the interpreter's symbols otherwise.
    if python not in needed:
        found.append(f"it does not link {python}")
    if strangers := needed - SYSTEM_LIBRARIES - {python}:
        found.append(f"it needs {', '.join(sorted(strangers))}")
    return found


if __name__ == "__main__":
    faults = [f"{name}: {why}" for name in sys.argv[1:] for why in complaints(Path(name))]
    sys.exit("\n".join(faults) or (None if sys.argv[1:] else __doc__))
