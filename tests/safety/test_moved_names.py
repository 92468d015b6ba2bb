"""Whichever private name of torch or Lightning moves, it costs the recording at worst, with one warning."""

import ast
import re

import pytest
from forked import Job, merge_here
from product import ROOT

STEPS = 5
ENTRIES = ["by_name", "profiler", "callback", "record", "run"]
# Each is needed at another moment: in `Trainer()`, on import, in a stage's set-up, and in a step.
CHOSEN = {
    "_init_profiler": ["by_name"],
    "_lightning_module": ["by_name", "profiler"],
    "_python_dispatch": ENTRIES,
    "_buffers": ["record"],
    "_data_fetcher": ["callback", "run"],
}


def private_names():
    names = set()
    for library in ("torch", "lightning"):
        tree = ast.parse((ROOT / "lightning_memprof" / "_internals" / f"{library}.py").read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(library + "."):
                names.update(node.module.split("."), (alias.name for alias in node.names))
            elif isinstance(node, ast.Attribute):
                names.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                names.add(node.value)
    return sorted(name for name in names if re.fullmatch(r"_[^\W_]\w*", name))


def cases():
    names = private_names()
    assert set(CHOSEN) < set(names)
    for name in names:
        if name in CHOSEN:
            yield pytest.param(name, CHOSEN[name], id=name)
        yield pytest.param(name, ENTRIES, id=f"{name}-everywhere", marks=pytest.mark.thorough)


@pytest.mark.parametrize(("name", "entries"), list(cases()))
def test_the_job_trains_on(tmp_path, name, entries):
    for job in [Job(tmp_path / entry, f"moved.{entry}", name) for entry in entries]:
        assert job.finish().said("trained") == [STEPS]
        assert "Traceback" not in job.stderr
        if warnings := job.said("warning"):
            assert len(warnings) == 1, warnings
            assert f"{name}_moved" in warnings[0][1]
        else:
            assert merge_here(job.folder)["ranks"][0]["status"] == "finished"


def test_the_callback_joins_before_the_checkpoints_without_lightnings_help(tmp_path):
    job = Job(tmp_path, "moved.without_reordering").finish()
    assert job.said("callbacks") == [["Timer", "MemProfCallback", "ModelCheckpoint"]]
    assert merge_here(tmp_path)["ranks"][0]["steps"] == STEPS
