"""The blocks of code that torch.compile generated, by the source that it was compiled from."""

import planted
import pytest
import torch
from product import MIB, assert_peak_adds_up, cli, device, labelled, line_of, merge, python, row_at, table
from torch import nn


class Products(nn.Module):
    """Inductor calls a library for each product, and so needs no C++ compiler."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.ones(8, 1024), requires_grad=False)
        self.second = nn.Parameter(torch.ones(1024, 2048))

    def forward(self, x):
        hidden = x @ self.first  # first
        return hidden @ self.second  # second


class Model(planted.Tiny):
    def __init__(self, backend):
        super().__init__()
        self.net = torch.compile(Products(), backend=backend)

    def training_step(self, batch, batch_idx):
        self.out = None
        self.out = self.net(batch.repeat(256, 1))  # calls
        return self.out.sum()


@pytest.fixture(autouse=True)
def fresh_compiler(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
    torch.compiler.reset()


def fit(folder, backend):
    planted.trainer(folder).fit(Model(backend), planted.loader())
    return device(merge(folder))


def test_inductors_blocks_have_their_source_lines_forward_apart_from_backward(tmp_path):
    peak = fit(tmp_path, "inductor")["peak"]
    assert_peak_adds_up(peak)
    forward = [row_at(peak["indirect"], __file__, mark) for mark in ("first", "second")]
    assert [(row["work"], row["bytes"]) for row in forward] == [("compiled", 2 * MIB), ("compiled", 4 * MIB)]
    # The only gradient is that of the second weight.
    second = row_at(peak["backward"], __file__, "second")
    assert (second["bytes"], second["module"]) == (8 * MIB, "net._orig_mod")
    assert sum(row["bytes"] for row in peak["backward"]) == labelled(peak["by_line"], "backward")["bytes"]
    assert "[compiled] return hidden @ self.second" in cli("merge", tmp_path).stdout


JOB = """
import sys, planted, torch

@torch.compile
def products(x, weight):
    return x @ weight  # product

class Model(planted.Tiny):
    def training_step(self, batch, batch_idx):
        self.out = products(batch.repeat(256, 1), torch.ones(8, 4096))
        return self.layer(batch).sum()

planted.trainer(sys.argv[1]).fit(Model(), planted.loader())
"""


@pytest.mark.thorough
def test_the_lines_in_inductors_cache_are_only_used_while_they_are_true(tmp_path):
    def compiled_at(name, text):
        (script := tmp_path / name).write_text(text)
        python(script, folder := tmp_path / f"logs-{len(list(tmp_path.iterdir()))}")
        (row,) = [row for row in device(merge(folder))["peak"]["indirect"] if row["bytes"] >= 4 * MIB]
        return row["file"], row["line"] - line_of(script, "product")

    assert compiled_at("job.py", JOB) == (str(tmp_path / "job.py"), 0)
    # The region's own line is its decorator or its `def`.
    for name, text in (("twin.py", JOB), ("job.py", "\n" * 20 + JOB)):
        file, offset = compiled_at(name, text)
        assert (file, offset in (-2, -1, 0)) == (str(tmp_path / name), True)


def test_without_inductor_they_have_their_region_and_compilation_has_a_label(tmp_path):
    def backend(graph, inputs):
        planted.spike(1)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    cpu = fit(tmp_path, backend)
    region = range(line_of(__file__, "first") - 1, line_of(__file__, "second") + 1)
    (forward,), backward = cpu["peak"]["indirect"], cpu["peak"]["backward"][0]
    assert (forward["line"] in region, forward["work"], forward["bytes"]) == (True, "compiled", 6 * MIB)
    assert (backward["line"] in region, backward["node"], backward["bytes"] >= 8 * MIB) == (
        True,
        "PyNode",
        True,
    )
    assert labelled(cpu["lines"], "compilation")["allocated_bytes"] >= MIB
    assert not any("symbolic_convert" in row["file"] for row in table(tmp_path, "stacks"))
