"""The walk finds on random graphs of objects what a naive one does, on every Python that the wheel claims."""

import collections
import random
import subprocess
import types

import planted
import pytest
import torch
from interpreters import find
from product import SCENARIOS, table

from lightning_memprof import _native

KIB = 1024


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"])
def test_sizes_paths_and_garbage(version):
    command = [find(version), SCENARIOS / "object_graphs.py", _native.__file__, "200"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.stderr, done.stdout) == ("", "True True\n")


def random_tree(draws, path, sizes, depth=0):
    """Containers around tensors, whose bytes it adds to `sizes` by their paths."""
    kind = draws.choice(
        ["tensor", "view", "array", "sparse"] if depth == 4 else ["list", "long", "dict", "object"]
    )
    if depth == 4:
        tensor = torch.ones(draws.randrange(1, 9) * KIB, dtype=torch.uint8)
        # A sparse tensor has an index of 8 bytes for each value.
        sizes[path] += tensor.nbytes * (9 if kind == "sparse" else 1)
        return {"tensor": tensor, "view": tensor[3:5], "array": tensor.numpy(), "sparse": tensor.to_sparse()}[
            kind
        ]

    def part(link):
        return random_tree(draws, path + link, sizes, depth + 1)

    if kind == "dict":
        return {"first": part('["first"]'), "layer3": part("[*]")}
    if kind == "object":
        made = types.SimpleNamespace(first=part(".first"), second=(part(".second[0]"), "text"))
        made.itself = made
        return made
    return collections.deque([*range(40 * (kind == "long")), part("[*]"), part("[*]")])


@pytest.mark.parametrize("seed", range(3))
def test_holders_of_tensors(tmp_path, seed):
    model, sizes, draws = planted.Tiny(), collections.Counter(), random.Random(seed)
    for name in "abcdef":
        setattr(model, name, random_tree(draws, f"model.{name}", sizes))
    planted.trainer(tmp_path).fit(model, planted.loader(3))
    found = collections.Counter()
    for row in table(tmp_path, "holders"):
        if row["root"] in [f"model.{name}" for name in "abcdef"] and row["walk"] == 0:
            found[row["path"]] += row["bytes"]
    assert found == sizes


def test_a_long_batch_keeps_its_order_and_a_long_key_is_not_spelled():
    batch = [*map(torch.ones, range(1, 41)), {"k" * 1000: torch.ones(1)}]
    names = [name for name, _ in _native.tensors_in(batch, "batch", objects=True)]
    assert names == [*(f"batch[{index}]" for index in range(40)), "batch[40][...]"]
