"""`diff`, on one script before and after an edit."""

import json
import runpy
import shutil

import planted
import pytest
from product import MIB, cli

BEFORE = """
import planted, torch
from torch import nn

def mib(size):
    return (size << 18,)

class Model(planted.Tiny):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 1024, bias=False))

    def training_step(self, batch, batch_idx):
        size = 2
        self.kept = [torch.ones(mib(size))]
        first = None
        self.kept.append(torch.ones(mib(size)))
        size = 3
        self.kept.append(torch.ones(mib(size)))
        size = 11
        gone = torch.ones(mib(size))
        self.kept.append(gone)
        edited = torch.ones(mib(5))
        self.kept.append(edited)
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, *_):
        self.kept.clear()
"""
EDITS = [
    ("import nn\n", "import nn\n" + "\n" * 7),
    # A third line with the same text, above the other two.
    ("        first =", "        size = 9\n        self.kept.append(torch.ones(mib(size)))\n        first ="),
    ("first = None\n", "size = 2\n        first = None\n"),
    ("size = 3", "size = 20"),
    ("        size = 11\n        gone = torch.ones(mib(size))\n", "        gone = None\n"),
    ("mib(5))", "mib(6))  # more"),
    ("512, 1024", "512, 3072"),
]
WRAPPED = """
Bare = Model

class Model(planted.Tiny):
    def __init__(self):
        super().__init__()
        self.net = Bare()
        del self.layer

    def training_step(self, batch, batch_idx):
        return self.net.training_step(batch, batch_idx)

    def on_train_batch_end(self, *_):
        self.net.kept.clear()
"""


def train(script, text, logs, **options):
    script.parent.mkdir(exist_ok=True)
    script.write_text(text)
    planted.trainer(logs, **options).fit(runpy.run_path(str(script))["Model"](), planted.loader())
    return logs


def after():
    text = BEFORE
    for old, new in EDITS:
        assert text.count(old) == 1
        text = text.replace(old, new)
    return text


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diff")
    return [
        train(folder / name / "train.py", text, folder / "logs" / name)
        for name, text in [("old", BEFORE), ("new", after())]
    ]


def diff(*arguments):
    return json.loads(cli("diff", *arguments, "--format", "json").stdout)


def changed(rows, key):
    return {row[key]: row["change_bytes"] / MIB for row in rows if row["change_bytes"]}


def test_every_table_sums_to_the_planted_change_with_the_largest_first(runs):
    found = diff(*runs)
    assert found["change_bytes"] == (9 + 17 - 11 + 1 + 4) * MIB
    for name in ("by_category", "by_module", "by_line"):
        changes = [row["change_bytes"] for row in found[name]]
        assert sum(changes) == found["change_bytes"]
        assert changes == sorted(changes, key=abs, reverse=True)
        for side in "ab":
            assert sum(row[f"{side}_bytes"] for row in found[name]) == found[side]["peak_bytes"]
    assert changed(found["by_category"], "category") == {"activations": 16, "parameters": 4}
    assert changed(found["by_module"], "module") == {"": 16, "body.1": 4}
    phases = changed(found["by_phase"], "phase")
    assert (phases["backward"], phases["setup"]) == (20, 4)
    assert diff(*reversed(runs))["change_bytes"] == -found["change_bytes"]


def test_lines_are_followed_across_edits_and_checkouts(runs):
    rows = {
        tuple(row[side] and row[side]["line"] for side in "ab"): (row["a_bytes"] / MIB, row["b_bytes"] / MIB)
        for row in diff(*runs)["by_line"]
        if (row["a"] or row["b"])["function"] == "training_step" and row["a_bytes"] + row["b_bytes"] >= MIB
    }
    assert rows == {
        (15, 22): (2, 2),
        (None, 24): (0, 9),
        (17, 27): (2, 2),
        (19, 29): (3, 20),
        (21, None): (11, 0),
        (23, 32): (5, 6),
    }


def test_the_text_leads_with_the_conclusion(runs):
    text = cli("diff", *runs).stdout
    assert text.startswith("B peaks 20.0 MiB (77%) higher than A.\n")
    first = text.partition("By line\n")[2].splitlines()[1]
    assert " ".join(first.split()).startswith("+17.0 MiB 3.0 MiB 20.0 MiB new/train.py:29 (was 19) self.kept")
    assert "old/train.py:21 (only in A)" in text


def test_a_wrapped_model_is_the_same_model(runs, tmp_path):
    found = diff(runs[0], train(tmp_path / "train.py", BEFORE + WRAPPED, tmp_path))
    assert (found["a"]["module_prefix"], found["b"]["module_prefix"]) == (None, "net")
    assert changed(found["by_module"], "module") == {}
    assert {"body.0", "body.1"} <= {row["module"] for row in found["by_module"]}


LAYERS = """
import planted, torch

class Model(planted.Tiny):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(512, size, bias=False) for size in {})
"""
ADAM = """
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def loss(self):
        return self.blocks[0](torch.ones(512)).sum()

    def training_step(self, batch, batch_idx):
        return self.loss()
"""
MANUAL = """
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss())
        optimizer.step()

    automatic_optimization = False
"""


def test_layers_that_changed_alike_are_one_row_of_the_text(tmp_path):
    for name, sizes in [("a", [512] * 13), ("b", [1024] * 12 + [2048])]:
        train(tmp_path / name / "train.py", LAYERS.format(sizes), tmp_path / name)
    rows = cli("diff", tmp_path).stdout.partition("By module\n")[2].splitlines()[1:3]
    assert [" ".join(row.split()) for row in rows] == [
        "+12.0 MiB 12.0 MiB 24.0 MiB blocks.* (12 modules)",
        "+3.0 MiB 1.0 MiB 4.0 MiB blocks.12",
    ]


def test_a_line_is_paired_with_the_label_of_the_same_work(tmp_path):
    for name, loop in [("manual", MANUAL), ("automatic", "")]:
        train(tmp_path / name / "train.py", LAYERS.format([2048]) + ADAM + loop, tmp_path / name)
    rows = [row for row in diff(tmp_path)["by_line"] if row["b_bytes"] >= MIB]
    assert {row["b"]["label"]: (row["a"]["text"], row["change_bytes"]) for row in rows} == {
        "optimizer.step": ("optimizer.step()", 0),
        "backward": ("self.manual_backward(self.loss())", 0),
        "before recording": (None, 0),
    }


def test_runs_in_one_folder_are_chosen_by_age_or_by_id(runs):
    expected, both = diff(*runs), runs[0].parent
    old, new = expected["a"]["run"], expected["b"]["run"]
    assert diff(both) == diff(both, both) == diff(both, "--run-a", old) == expected
    assert diff(both, "--run-a", new, "--run-b", old)["change_bytes"] == -20 * MIB
    assert "the start of several runs' ids" in cli("diff", both, "--run-a", old[:2], check=False).stderr
    assert "the same peak" in cli("diff", both, "--run-a", new).stdout
    done = cli("diff", runs[0], check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "--run-a" in done.stderr


def test_what_was_not_recorded_is_not_compared(runs, tmp_path):
    logs = shutil.copytree(runs[1], tmp_path / "logs")
    next(logs.glob("**/peaks-*")).unlink()
    found = diff(runs[0], logs)
    assert (found["change_bytes"], found["by_line"], found["by_category"]) == (20 * MIB, None, None)
    assert "B has no categories, modules or lines" in cli("diff", runs[0], logs).stdout
    next(logs.glob("**/phases-*")).unlink()
    done = cli("diff", runs[0], logs, check=False)
    assert done.returncode == 2
    assert "measured no memory" in done.stderr
