"""How much of real models' backward, and of a compiled model, has a line of the model.

With BACKWARD_TEST_DEVICE=cpu and under tests/simulated_gpu, tiny models try the test itself out.
"""

import os

import pytest
from product import MIB, assert_peak_adds_up, cli, device, merge, start, table

pytestmark = [pytest.mark.gpu, pytest.mark.hardware]

ACCELERATOR = os.environ.get("BACKWARD_TEST_DEVICE", "cuda")
EAGER = [
    f"{name}{change}"
    for name in ("gpt2", "resnet50", "llama")
    for change in ("", "+checkpoint", "+reentrant")
]
COMPILED = "vit+compile"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The eager models train while the other one compiles."""
    folder = tmp_path_factory.mktemp("backward")
    jobs = [start("backward_of_real_models.py", folder, ACCELERATOR, *cases) for cases in (EAGER, [COMPILED])]
    for job in jobs:
        stdout, stderr = job.communicate()
        print(stdout, stderr[-3000:] if job.returncode else "")
        assert "lightning-memprof stopped" not in stderr, stderr
    return folder


def backwards_blocks(folder):
    """Each group of blocks that a node or autograd made, at the peak of the backward phase, with its site."""
    sites = {row["site"]: row for row in table(folder, "sites")}
    peaks = [row for row in table(folder, "peaks") if row["device"].startswith(ACCELERATOR)]
    peak = [row for row in peaks if row["phase"] == "backward" and not row["first_step"]][-1]
    groups = [(group, sites[group["site"]]) for group in peak["blocks"]]
    return sites, [(group, site) for group, site in groups if site["node"] or site["label"] == "backward"]


def size(groups):
    return sum(group["block_bytes"] * group["count"] for group, _ in groups)


@pytest.mark.parametrize("case", EAGER)
def test_backwards_bytes_have_a_node_and_a_line_or_a_parameter(trained, case):
    def has_a_line(site):
        return site is not None and bool(site["file"] or has_a_line(sites.get(site["forward_site"])))

    sites, groups = backwards_blocks(trained / case)
    named = [
        (group, site)
        for group, site in groups
        if site["node"] and (has_a_line(site) or (site["node"] == "AccumulateGrad" and group["name"]))
    ]
    recomputed = size((group, site) for group, site in groups if site["recomputed"])
    print(
        f"{case}: {size(named) / size(groups):.4%} of {size(groups) / MIB:.1f} MiB named,"
        f" {recomputed / MIB:.1f} MiB recomputed, {len(sites)} sites"
    )
    if case in ("gpt2", "llama+checkpoint"):
        print(cli("merge", trained / case, "--rank", 0).stdout)
    assert size(named) >= 0.99 * size(groups), [pair for pair in groups if pair not in named]
    assert any(site["recomputed"] for site in sites.values()) == ("+" in case)
    peak = device(merge(trained / case))["peak"]
    assert_peak_adds_up(peak)
    assert sum(row["bytes"] for row in peak["backward"]) == sum(
        row["bytes"] for row in peak["by_line"] if row["label"] == "backward"
    )


def test_the_logits_say_their_shape(trained):
    blocks = device(merge(trained / "gpt2"))["peak"]["largest_blocks"]
    shapes = [(block["shape"], block["saved_by"]) for block in blocks if block["saved_by"]]
    print(shapes)
    assert ([4096, 50257] if ACCELERATOR == "cuda" else [128, 2000]) in [shape for shape, _ in shapes]


def test_a_compiled_models_blocks_have_source_lines(trained):
    folder = trained / COMPILED
    print(cli("merge", folder, "--rank", 0).stdout)
    sites, backward = backwards_blocks(folder)
    source = {row["site"]: sites[row["source_site"]] for row in table(folder, "compiled")}
    peaks = [row for row in table(folder, "peaks") if row["device"].startswith(ACCELERATOR)]
    peak = [row for row in peaks if row["phase"] == "forward" and not row["first_step"]][-1]
    groups = [(group, sites[group["site"]]) for group in peak["blocks"]]
    forward = [(group, site) for group, site in groups if site["via"] == "torch.compile"]
    shares = {}
    for name, groups in (
        ("forward", forward),
        ("backward", [pair for pair in backward if pair[1]["node"] == "PyNode"]),
    ):
        found = [(group, site) for group, site in groups if site["site"] in source]
        lines = {(source[site["site"]]["file"], source[site["site"]]["line"]) for _, site in found}
        shares[name] = (size(found) / max(size(groups), 1), len(lines))
        print(
            f"compiled {name}: {shares[name][0]:.2%} of {size(groups) / MIB:.1f} MiB, on {len(lines)} lines"
        )
    assert shares["forward"][0] >= 0.9
    assert shares["forward"][1] >= 5
    assert shares["backward"][0] >= 0.9
