"""The blocks of code that torch.compile generated, by the source that it was compiled from."""

import planted
import pytest
import torch
from product import MIB, assert_peak_adds_up, cli, device, labelled, line_of, merge, row_at, table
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
def fresh_compiler():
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
