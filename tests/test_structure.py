"""No file of the engine imports itself, directly or through others.

Rust allows cycles inside a crate, so the compiler does not check this. An import counts against the
file that defines the name, however many `mod.rs` files pass it on. Unit tests are left out.
"""

import graphlib
import re
from pathlib import Path

import pytest

ENGINE = Path(__file__).parent.parent / "crates" / "engine" / "src"

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\bb?r(\#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.S
)
UNIT_TESTS = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{$.*?^\}$", re.S | re.M)
USE = re.compile(r"\b(?P<visibility>pub(?:\([^)]*\))?\s+)?use\s+(?P<tree>[^;]+);")
PATH = re.compile(r"(?<![\w:.])(?:[A-Z]\w*(?:::\w+)*|\w+(?:::\w+)+|\w+(?=\())")


def flatten(tree):
    """The paths in a `use` tree: `a::{b, c::d}` gives `a::b` and `a::c::d`."""
    prefixes, path = [""], ""
    for token in re.split(r"([{},])", tree + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token in ("}", ",") and path:
            yield (prefixes[-1] + path).removesuffix("::self")
        if token == "}":
            prefixes.pop()
        path = "" if token in ("{", "}", ",") else token.strip()


class Module:
    """One file: the names that its `use` lines bind, and the paths that it depends on."""

    def __init__(self, file):
        code = COMMENT_OR_LITERAL.sub("", file.read_text(encoding="utf-8"))
        code = UNIT_TESTS.sub("", code)
        self.bindings = {}
        self.paths = [path.split("::") for path in PATH.findall(USE.sub("", code))]
        for use in USE.finditer(code):
            for item in flatten(use["tree"]):
                path, _, alias = item.partition(" as ")
                segments = path.split("::")
                assert segments[-1] != "*", f"{file} hides what it imports behind a glob"
                self.bindings[alias or segments[-1]] = segments
                if not use["visibility"]:
                    self.paths.append(segments)


class Crate:
    """The files under `root`, by module path: `a/b.rs` is `("a", "b")`, and `lib.rs` is `()`."""

    def __init__(self, root):
        self.files, self.modules = {}, {}
        for file in sorted(root.rglob("*.rs")):
            relative = file.relative_to(root)
            parts = relative.with_suffix("").parts
            name = parts[:-1] if parts[-1] in ("mod", "lib") else parts
            self.files[name], self.modules[name] = relative.as_posix(), Module(file)

    def definer(self, module, path):
        """The module that defines `path` as `module` spells it, or `module` if no other does."""
        if not path:
            return module
        head, *rest = path
        keywords = {"crate": (), "self": module, "super": module[:-1]}
        if head in keywords:
            return self.definer(keywords[head], rest)
        if (*module, head) in self.modules:
            return self.definer((*module, head), rest)
        binding = self.modules[module].bindings.get(head)
        if binding and binding[0] != head:
            return self.definer(module, binding + rest)
        return module

    def imports(self):
        """For each file, the other files that it imports from."""
        return {
            self.files[name]: {self.files[self.definer(name, path)] for path in module.paths}
            - {self.files[name]}
            for name, module in self.modules.items()
        }


def find_cycle(imports):
    """The files of one cycle, or an empty set if there is none."""
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


def test_the_engine_has_no_import_cycle():
    imports = Crate(ENGINE).imports()
    assert "format/header.rs" in imports["model.rs"]
    assert find_cycle(imports) == set()


@pytest.mark.parametrize(
    ("page", "is_cyclic"),
    [
        ("use crate::model::Model;", True),
        ("use crate::Model;", True),
        ("use super::super::{model::{self}, Error};", True),
        ("use crate::{Error, Model as Owner};", True),
        ("fn load() { crate::model::Model::new(); }", True),
        ('const QUOTE: char = \'"\'; use crate::Model; const EMPTY: &str = "";', True),
        ("use crate::Error;", False),
        ('/// See [`crate::Model`].\nconst NAME: &str = "crate::Model";', False),
        ("#[cfg(test)]\nmod tests {\n    use crate::Model;\n}", False),
    ],
)
def test_a_cycle_is_found_through_reexports(tmp_path, page, is_cyclic):
    files = {
        "lib.rs": "mod error; mod model; mod store; pub use error::Error; pub use model::Model;",
        "error.rs": "pub struct Error;",
        "model.rs": "use crate::store::Cache; pub struct Model;",
        "store/mod.rs": "mod cache; mod page; pub(crate) use self::cache::Cache;",
        "store/cache.rs": "use super::page::Page; pub struct Cache;",
        "store/page.rs": f"{page}\npub struct Page;",
    }
    (tmp_path / "store").mkdir()
    for name, code in files.items():
        (tmp_path / name).write_text(code, encoding="utf-8")
    cycle = {"model.rs", "store/cache.rs", "store/page.rs"} if is_cyclic else set()
    assert find_cycle(Crate(tmp_path).imports()) == cycle
