"""The files of each Rust crate import one another in no circle.

A name counts as an import of the file that defines it, whichever file re-exports it. So a `mod.rs` that only
re-exports its parts imports none of them.
"""

import graphlib
import re

import pytest
from product import ROOT

NOT_CODE = re.compile(
    r"""//[^\n]*|r(#+)".*?"\1|'\\?"'|"(?:\\.|[^"\\])*"|#\[cfg\(test\)\]\nmod \w+ \{.*""", re.S
)
INLINE_MODULE = re.compile(r"^mod \w+ \{.*?^\}", re.S | re.M)
USE = re.compile(r"\b(pub(?:\([\w ]+\))? )?use ([^;]+);")
INNERMOST_LIST = re.compile(r"((?:\w+::)*)\{([^{}]*)\}")


def paths_in(tree):
    """The paths of a `use` statement, each with the name that it binds."""

    def spread(match):
        return ",".join(match[1] + item.strip() for item in match[2].split(",") if item.strip())

    while "{" in tree:
        tree = INNERMOST_LIST.sub(spread, tree)
    for item in tree.split(","):
        path, _, alias = item.strip().removesuffix("::self").partition(" as ")
        yield alias or path.rpartition("::")[2], path.removesuffix("::*").split("::")


class File:
    def __init__(self, text):
        code = INLINE_MODULE.sub(lambda match: match[0].replace("super::", ""), NOT_CODE.sub("", text))
        self.body = USE.sub("", code)
        self.uses = [
            (name, path, bool(is_public))
            for is_public, tree in USE.findall(code)
            for name, path in paths_in(tree)
        ]

    def paths(self):
        words = set(re.findall(r"\w+", self.body))
        yield from (path for name, path, is_public in self.uses if not is_public or name in words)
        yield from (path.split("::") for path in re.findall(r"\w+(?:::\w+)+", self.body))


def home(files, module, path):
    """The module that `path` leads to from `module`. A path into another crate leads to `module`."""
    if not path:
        return module
    first, *rest = path
    step = {"crate": (), "super": module[:-1], "self": module}.get(first, (*module, first))
    if step in files:
        return home(files, step, rest)
    for name, used, _ in files[module].uses:
        if name == first != used[0]:
            return home(files, module, used + rest)
        is_a_part = name == "*" and (part := (*module, *used)) in files
        if is_a_part and re.search(rf"\bpub\S* \w+ {first}\b", files[part].body):
            return part
    return module


def circle_among(texts):
    """`texts` has each file by its path under `src`, without `.rs`."""
    files = {
        tuple(part for part in name.split("/") if part not in ("mod", "lib")): File(text)
        for name, text in texts.items()
    }
    graph = {
        module: {home(files, module, path) for path in file.paths()} - {module}
        for module, file in files.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join("/".join(module) or "lib" for module in reversed(error.args[1]))
    return None


@pytest.mark.parametrize("source", sorted(ROOT.glob("rust/*/src")), ids=lambda source: source.parent.name)
def test_a_crate_has_no_import_circle(source):
    files = {str(file.relative_to(source).with_suffix("")): file.read_text() for file in source.rglob("*.rs")}
    circle = circle_among(files)
    assert circle is None


@pytest.mark.parametrize(
    ("code", "is_a_circle"),
    [
        ("use crate::{\n    parts::{self, a::A},\n};", True),
        ("use crate::Renamed;", True),
        ("fn b() -> super::A {}", True),
        ("use super::a; // is a module", True),
        ('use std::a::A; // use crate::A;\nconst B: &str = "crate::A";', False),
        ("#[cfg(test)]\nmod tests {\n    use crate::A;\n}", False),
    ],
)
def test_a_circle_is_found_however_it_is_written(code, is_a_circle):
    others = {
        "lib": "mod parts; pub use parts::{A, A as Renamed};",
        "parts/mod": "mod a; mod b; pub use a::*;",
        "parts/a": "use super::b::B; pub struct A(B);",
    }
    assert (circle_among(others | {"parts/b": code}) is not None) == is_a_circle
