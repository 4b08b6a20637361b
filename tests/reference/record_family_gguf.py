"""Records what llama.cpp's converter writes for `families`: its model keys, and tensors' digests.

Run `python tests/reference/record_family_gguf.py` after changing a family's `blocks` checkpoint.
It builds llama.cpp and installs PyTorch as the benchmarks do, unless they already have.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import gguf

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parent), str(HERE.parents[1] / "benches" / "race")]

from families.gguf_layout import RECORD, digests  # noqa: E402
from families.gguf_variants import VARIANTS  # noqa: E402
from family_files import FamilyFiles  # noqa: E402
from models import HOME  # noqa: E402
from peer import Peer  # noqa: E402


def record(path):
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    keys = {
        name: {"type": field.types[-1].name, "value": field.contents()}
        for name, field in reader.fields.items()
        if name.startswith(f"{architecture}.")
    }
    return {"architecture": architecture, "keys": keys, "tensors": digests(path)}


def lines(value, depth):
    """JSON with a line for each key and each tensor."""
    if not (depth and isinstance(value, dict)):
        return json.dumps(value)
    members = (f"{json.dumps(key)}: {lines(own, depth - 1)}" for key, own in value.items())
    return "{\n" + ",\n".join(members) + "\n}"


if __name__ == "__main__":
    peer = Peer(HOME)
    peer.install()
    with (
        contextlib.closing(FamilyFiles(peer, "blocks")) as files,
        tempfile.TemporaryDirectory() as folder,
    ):
        recorded = {
            name: record(files.convert(variant, Path(folder) / f"{name}.gguf"))
            for name, variant in VARIANTS.items()
        }
    RECORD.write_text(lines(recorded, depth=3) + "\n")
