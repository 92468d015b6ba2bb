"""Backward's blocks, by their autograd node and the forward line that made it."""

import re
import subprocess
import threading
from collections import Counter

import planted
import pytest
import torch
from product import MIB, ROOT, cli, device, embedded, labelled, line_of, merge, python, row_at, run, table
from torch import nn
from torch.utils.checkpoint import checkpoint
from verdicts import on_each_device

import lightning_memprof

FLOATS = MIB // 4


def fit(folder, model, accelerator="cpu", **options):
    planted.trainer(folder, accelerator=accelerator, **options).fit(model, planted.loader())
    return device(merge(folder))


def large(rows):
    """The rows of a MiB or more, as their mark, node, module and MiB."""
    marks = dict(
        enumerate((text.rpartition("# ")[2] for text in (ROOT / __file__).read_text().splitlines()), 1)
    )
    return {
        (marks.get(row["line"]), row["node"], row["module"], row["bytes"] // MIB)
        for row in rows
        if row["bytes"] >= MIB
    }


def allocated(folder, wanted=lambda site: True):
    """What all steps allocated, by the node and the line of its forward site."""
    sites = {row["site"]: row for row in table(folder, "sites")}
    sums = Counter()
    for total in table(folder, "site_totals"):
        if (site := sites[total["site"]])["node"] and wanted(site):
            sums[site["node"], sites.get(site["forward_site"], {}).get("line")] += total["allocated_bytes"]
    return sums


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Varied(planted.Tiny):
    """Has each node allocate a size of its own, and notes the line that anomaly mode has for it."""

    def __init__(self):
        super().__init__()
        self.truth, self.hooks = Counter(), 0

    def training_step(self, batch, batch_idx):
        def elsewhere():
            made.append(self.layer.weight.cos())

        with torch.autograd.set_detect_anomaly(True, check_nan=False):
            made, x = [], batch.requires_grad_()
            for _ in range(2):
                x = x * self.layer.bias
                x = nn.functional.layer_norm(x, (8,)).t().contiguous().t()
            x[0] += Double.apply(x[1])
            thread = threading.Thread(target=elsewhere)
            thread.start()
            thread.join()
            loss = x.softmax(1).sum() + made[0].sum()
        queue, seen = [loss.grad_fn], set()
        for node in queue:
            if node is not None and node not in seen and node.next_functions:
                seen.add(node)
                queue.extend(earlier for earlier, _ in node.next_functions)
                self.plant(node)
        return loss

    def plant(self, node):
        def hook(*_):
            torch.empty(size, dtype=torch.uint8, device=self.device)  # hook

        self.hooks += 1
        size = self.hooks * 512
        name = type(node).__name__.replace("DoubleBackward", "PyNode")
        lines = re.findall(rf'{re.escape(__file__)}", line (\d+)', "".join(node.metadata["traceback_"]))
        self.truth[name, int(lines[-1])] += size
        node.register_prehook(hook)


@on_each_device
def test_every_node_has_the_line_that_anomaly_mode_stores(tmp_path, accelerator):
    fit(tmp_path, model := Varied(), accelerator)
    assert {"PyNode", "CopySlices", "CosBackward0", "NativeLayerNormBackward0"} < {
        name for name, _ in model.truth
    }
    assert allocated(tmp_path, lambda site: site["line"] == line_of(__file__, "hook")) == model.truth


class Slicer(nn.Module):
    """Its forward takes nothing, and its backward makes a gradient of the whole weight."""

    def __init__(self, mebibytes):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(mebibytes * FLOATS))

    def forward(self, _=None):
        return self.weight[:4].sum()  # slices


class Sliced(planted.Tiny):
    def __init__(self):
        super().__init__()
        self.a, self.b = Slicer(20), Slicer(40)
        self.summed = nn.ParameterList([torch.ones(60 * FLOATS)])

    def training_step(self, batch, batch_idx):
        # The gradient of a sum is a broadcast, which AccumulateGrad has to copy.
        return self.a() + self.b() + self.summed[0].sum()  # calls


SLICED = {("slices", "SliceBackward0", "a", 20), ("slices", "SliceBackward0", "b", 40)}


@on_each_device
def test_the_peak_splits_backwards_row_by_line_node_and_module(tmp_path, accelerator):
    gpu = fit(tmp_path, Sliced(), accelerator)
    peak = gpu["peak"]
    assert large(peak["backward"]) == {*SLICED, (None, "AccumulateGrad", "summed", 60)}
    assert peak["backward"][0]["parameter"] == "summed.0"
    assert sum(row["bytes"] for row in peak["backward"]) == labelled(peak["by_line"], "backward")["bytes"]
    line = row_at(gpu["lines"], __file__, "slices")
    assert (line["allocated_bytes"] // MIB, line["indirect"]["backward"]["allocated_bytes"] // MIB) == (
        0,
        240,
    )
    number = line_of(__file__, "slices")
    assert re.search(
        rf"60.0 MiB +\S+:{number} +\[backward\] return self.weight", cli("merge", tmp_path).stdout
    )
    assert re.search(r"240.0 MiB .*\^ \[backward\]", cli("lines", tmp_path).stdout)
    cli("merge", tmp_path, "--output", page := tmp_path / "page.html")
    (calls,) = [box for box in embedded(page, 0, "icicles")["stack"]["children"] if "calls" in box["text"]]
    (work,) = calls["children"][0]["children"][:1]
    assert (work["name"], work["text"], work["bytes"] // MIB) == ("[backward]", "SliceBackward0", 60)
    assert "made by SliceBackward0" in [block["node"] for block in embedded(page, 0, "blocks")]


@on_each_device
@pytest.mark.usefixtures("no_other_models")
def test_in_a_script_the_line_that_calls_backward_is_split(tmp_path, accelerator):
    with lightning_memprof.record(tmp_path):
        model = Sliced().to(accelerator)
        for _ in range(3):
            model.zero_grad()
            loss = model.a() + model.b()
            loss.backward()  # differentiates
        planted.spike(200, accelerator)
    peak = device(merge(tmp_path))["peak"]
    assert {(mark, node, size) for mark, node, _, size in large(peak["backward"])} == {
        (mark, node, size) for mark, node, _, size in SLICED
    }
    assert row_at(peak["by_line"], __file__, "differentiates")["bytes"] == sum(
        row["bytes"] for row in peak["backward"]
    )


class Wide(nn.Module):
    def forward(self, x):
        wide = x.repeat(1, 10 * FLOATS // 16)  # widens
        return wide.sin().sum()  # bends


@on_each_device
@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_named_and_its_nodes_have_their_lines(tmp_path, accelerator, reentrant):
    class Checkpointed(planted.Tiny):
        def training_step(self, batch, batch_idx):
            return checkpoint(self.wide, self.layer(batch), use_reentrant=reentrant)

    model = Checkpointed()
    model.wide = Wide()
    peak = fit(tmp_path, model, accelerator)["peak"]
    # The sine's backward makes a cosine, and its product with the gradient.
    assert {row for row in large(peak["backward"]) if row[0] == "bends"} == {
        ("bends", "SinBackward0", "wide", 20)
    }
    again = row_at(peak["indirect"], __file__, "widens")
    assert (again["work"], again["bytes"]) == ("recomputed", 10 * MIB)
    assert "[recomputed] wide = x.repeat" in cli("merge", tmp_path).stdout


@on_each_device
def test_a_second_derivative_leads_back_to_the_forward_line(tmp_path, accelerator):
    class Penalized(planted.Tiny):
        def training_step(self, batch, batch_idx):
            (slope,) = torch.autograd.grad(self.wide(x := self.layer(batch)), x, create_graph=True)
            return slope.sum()

    model = Penalized()
    model.wide = Wide()
    peak = fit(tmp_path, model, accelerator)["peak"]
    assert peak["phase"] == "backward"
    assert ("bends", "CosBackward0", "wide") in {row[:3] for row in large(peak["backward"])}
    # On a GPU, the first matrix product on autograd's thread also takes cuBLAS's workspace.
    others = [row for row in large(peak["backward"]) if row[0] not in ("bends", "widens")]
    assert [row[1:3] for row in others] in ([], [("AddmmBackward0", "layer")] * (accelerator == "cuda"))


def test_an_exception_in_backward_leaves_no_node_behind(tmp_path):
    class Raising(planted.Tiny):
        def on_train_start(self):
            loss = self.layer.weight.exp().sum()
            loss.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                loss.backward()
            planted.spike(1)

    fit(tmp_path, Raising())
    assert row_at(table(tmp_path, "sites"), planted.__file__, "spike")["node"] is None


def test_a_cpp_exception_passes_through_the_hook(tmp_path):
    run("error_in_backward.py", tmp_path)


def test_a_node_from_before_the_recording_has_its_name_and_no_line(tmp_path):
    with lightning_memprof.record(tmp_path / "earlier"):
        loss = Slicer(5)()
    with lightning_memprof.record(tmp_path / "later"):
        loss.backward()
    assert large(device(merge(tmp_path / "later"))["peak"]["backward"]) == {(None, "SliceBackward0", "", 5)}


@pytest.mark.usefixtures("no_other_models")
def test_under_ddp_a_communication_hook_runs_in_the_parameters_node(tmp_path):
    def hook(_, bucket):
        torch.empty(3 * MIB, dtype=torch.uint8)
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with lightning_memprof.record(tmp_path):
            model = nn.parallel.DistributedDataParallel(nn.Sequential(Slicer(2)))
            model.register_comm_hook(None, hook)
            model(None).backward()
    finally:
        torch.distributed.destroy_process_group()
    sizes = {key: size // MIB for key, size in allocated(tmp_path).items() if size >= MIB}
    assert sizes == {("SliceBackward0", line_of(__file__, "slices")): 2, ("AccumulateGrad", None): 3}


def test_what_backward_leaks_is_followed_as_one_and_blamed_on_no_forward_line(tmp_path):
    class Keeping(Sliced):
        def on_after_backward(self):
            self.kept += [self.a.weight.grad, self.b.weight.grad]

    model = Keeping()
    model.a, model.b, model.summed[0] = Slicer(1), Slicer(2), torch.ones(1)
    planted.trainer(tmp_path).fit(model, planted.loader(16))
    (leak,) = [finding for finding in merge(tmp_path)["findings"] if finding["code"] == "leak"]
    assert "3.0 MiB a step from [backward]." in leak["message"]


def test_more_steps_make_no_more_sites(tmp_path):
    for epochs in (2, 6):
        fit(tmp_path / str(epochs), Varied(), max_epochs=epochs)
    assert len(table(tmp_path / "2", "sites")) == len(table(tmp_path / "6", "sites"))


def test_a_request_that_fails_in_backward_names_its_forward_line(tmp_path):
    class Huge(planted.Tiny):
        def training_step(self, batch, batch_idx):
            return self.layer.bias[:1].expand(1 << 55)[:1].sum()  # asks

    with pytest.raises(RuntimeError, match="memory"):
        fit(tmp_path, Huge())
    (finding,) = [finding for finding in merge(tmp_path)["findings"] if finding["code"] == "oom"]
    number = line_of(__file__, "asks")
    assert re.search(rf"the backward of \S+:{number} \(SliceBackward0\) asked for", finding["message"])
    assert finding["stack"][0]["line"] == number


def test_where_the_hooks_cannot_be_set_backward_stays_whole_and_a_note_says_why(tmp_path):
    (tmp_path / "counter.c").write_text(
        "long _ZN2at15sequence_number17get_and_incrementEv(void) { static __thread long n; return n++; }"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "counter.so", "counter.c"], cwd=tmp_path, check=True)
    job = """
import sys, torch, lightning_memprof
with lightning_memprof.record(sys.argv[1]):
    torch.ones(1 << 20, requires_grad=True)[:4].sum().backward()
"""
    python("-c", job, tmp_path, env={"LD_PRELOAD": str(tmp_path / "counter.so")})
    report = merge(tmp_path)
    assert any(
        note.startswith("Backward is not split by forward line: another")
        for note in report["ranks"][0]["notes"]
    )
    assert device(report)["peak"]["by_line"][0]["bytes"] // MIB == 8
    assert device(report)["peak"]["backward"] is None
    assert "does not have autograd's nodes" in device(report)["peak"]["backward_reason"]
