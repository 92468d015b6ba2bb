"""`record()` around plain loops, and around Trainers."""

import ctypes
import os
import re
import weakref

import planted
import pytest
import torch
from product import MIB, ROOT, assert_peak_adds_up, device, merge, row_at, table
from torch import nn
from verdicts import assert_at, assert_healthy, found, on_each_device, only_warning

import lightning_memprof

pytestmark = pytest.mark.usefixtures("no_other_models")


class Net(nn.Module):
    """Its forward saves 8 MiB."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, batch):
        return self.layer(batch).repeat(1, 1 << 17).relu_().sum()  # wide


def peaks(folder, where="cpu"):
    rows = [row for row in table(folder, "phases") if row["device"] == where]
    return {(row["step"], row["phase"]): row["peak_bytes"] // MIB for row in rows}


@on_each_device
def test_steps_and_phases_come_from_the_loop(tmp_path, accelerator):
    backward, methods = torch.autograd.backward, dict(vars(torch.optim.Optimizer))
    with lightning_memprof.record(tmp_path):
        model = Net().to(accelerator)
        optimizer = torch.optim.Adam(model.parameters())
        for batch in planted.loader(5):
            planted.spike(200, accelerator)
            optimizer.zero_grad()
            model(batch.to(accelerator)).backward()
            optimizer.step()
    assert (torch.autograd.backward, vars(torch.optim.Optimizer)) == (backward, methods)
    assert "LIGHTNING_MEMPROF_RUN_ID" not in os.environ

    report = merge(tmp_path)
    assert (report["ranks"][0]["status"], report["ranks"][0]["steps"]) == ("finished", 5)
    assert device(report)["device"].startswith(accelerator)
    assert_healthy(report)
    assert_peak_adds_up(device(report)["peak"])
    assert device(report)["peak"]["by_category"].keys() >= {"parameters", "gradients", "optimizer_state"}
    seen = peaks(tmp_path, device(report)["device"])
    assert [phase for step, phase in seen if step == 0] == ["setup", "forward", "backward", "optimizer"]
    assert [phase for step, phase in seen if step == 3] == ["data", "forward", "backward", "optimizer"]
    assert seen[0, "setup"] >= 200 <= seen[3, "data"]
    if accelerator == "cpu":
        assert [seen[3, phase] for phase in ("data", "forward", "optimizer")] == [200, 8, 0]


def test_a_model_from_before_is_named_and_not_kept_alive(tmp_path):
    model = nn.Sequential(Net())
    with lightning_memprof.record(tmp_path):
        model(torch.ones(2, 8)).backward()
        gone = weakref.ref(model)
        del model
        assert gone() is None
    modules = {row["module"]: row["bytes"] for row in device(merge(tmp_path))["peak"]["by_module"]}
    assert any(name.endswith("0") and size >= 8 * MIB for name, size in modules.items()), modules


def test_a_leak_has_its_line_and_its_variable(tmp_path):
    with lightning_memprof.record(tmp_path):
        model, losses = Net(), []
        model.register_buffer("table", torch.ones(16 * MIB))
        optimizer = torch.optim.SGD(model.parameters())
        for batch in planted.loader(8):
            model(batch).backward()
            optimizer.step()
            losses.append(model(batch))
    report = merge(tmp_path)
    leak = only_warning(report, "retained-graph")
    assert_at(leak, __file__, "wide")
    assert (leak["holder"], leak["figures"]["bytes_per_step"] // MIB) == ("losses[*]", 8)
    assert "leftover" not in [finding["code"] for finding in report["findings"]]


@on_each_device
@pytest.mark.parametrize("kept", ["batch", "output", "late model's output"])
def test_a_leak_counts_the_loops_first_turn(tmp_path, accelerator, kept):
    with lightning_memprof.record(tmp_path):
        model, outputs = nn.Linear(8, 8).to(accelerator), [torch.ones(MIB // 4, device=accelerator)]
        optimizer = torch.optim.SGD(model.parameters())
        late = nn.Linear(8, 8).to(accelerator) if kept.startswith("late") else model
        for _ in range(8):
            batch = torch.ones(MIB // 2, 8, device=accelerator)
            outputs.append(batch if kept == "batch" else late(batch).detach())
            model(batch[0]).sum().backward()
            optimizer.step()
    report = merge(tmp_path)
    leak = only_warning(report, "leak")
    assert (leak["bytes"], leak["figures"]["blocks"], leak["figures"]["since_step"]) == (8 * 16 * MIB, 8, 0)
    assert "leftover" not in [finding["code"] for finding in report["findings"]]


def test_a_leak_leaves_out_a_workspace_that_is_as_large_as_what_is_kept(tmp_path):
    with lightning_memprof.record(tmp_path):
        model, outputs = nn.Linear(8, 8), []
        optimizer = torch.optim.SGD(model.parameters())
        for turn in range(8):
            made = [torch.ones(4 * MIB + extra) for extra in ((0,) if turn else (0, MIB))]
            outputs.append(made.pop(0))
            if made:
                # Only C holds it, as cuBLAS does its own.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(made.pop()))
            model(torch.ones(8)).sum().backward()
            optimizer.step()
    leak = only_warning(merge(tmp_path), "leak")
    assert (leak["bytes"], leak["figures"]["blocks"]) == (8 * 16 * MIB, 8)


def test_a_leak_leaves_out_the_one_output_that_is_kept_of_another_layer(tmp_path):
    model, kept = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), [None]
    model[0].register_forward_hook(lambda *call: kept.__setitem__(0, call[2]))
    with lightning_memprof.record(tmp_path) as recording, torch.no_grad():
        for _ in range(8):
            kept.append(model(torch.ones(MIB // 8, 8)))
            recording.step()
    assert found(merge(tmp_path), "leak")["bytes"] == 8 * 4 * MIB


def test_a_leak_from_two_lines_is_dated_by_the_earlier(tmp_path):
    with lightning_memprof.record(tmp_path) as recording:
        kept = []
        for step in range(16):
            if step >= 3:
                kept.append(torch.ones(MIB // 4))
            if step >= 8:
                kept.append(torch.ones(MIB))
            recording.step()
    leak = found(merge(tmp_path), "leak")
    assert (leak["bytes"], leak["figures"]["since_step"]) == ((13 + 8 * 4) * MIB, 3)


def test_a_first_forward_that_fails_has_its_modules(tmp_path):
    def train():
        model = nn.Sequential(nn.Identity(), Net())
        torch.optim.SGD(model.parameters())
        return model(torch.ones(2, 8)), 1 / 0

    with pytest.raises(ZeroDivisionError), lightning_memprof.record(tmp_path):
        train()
    largest = device(merge(tmp_path))["peak"]["by_module"][0]
    assert (largest["module"], largest["bytes"] // MIB) == ("1", 8)


def test_steps_and_phases_by_hand(tmp_path):
    with lightning_memprof.record(tmp_path) as recording:
        for step in range(3):
            recording.phase("data")
            planted.spike(10 + step)
            with recording.phase("predict"):
                planted.spike(30)
            planted.spike(20)
            recording.step()
        with pytest.raises(ValueError, match="'eval' is not a phase"):
            recording.phase("eval")
    assert merge(tmp_path)["ranks"][0]["steps"] == 3
    seen = peaks(tmp_path)
    assert [(seen[step, "data"], seen[step, "predict"]) for step in range(3)] == [(20, 30)] * 3


def test_the_phases_that_can_be_named_are_the_formats(tmp_path):
    vocabulary = (ROOT / "rust/format/src/vocabulary.rs").read_text()
    variants = re.search(r"pub enum Phase \{(.*?)\}", vocabulary, re.DOTALL)[1]
    names = [name.lower() for name in re.findall(r"^ +(\w+),", variants, re.MULTILINE)]
    with lightning_memprof.record(tmp_path) as recording:
        for name in names:
            recording.phase(name)
            planted.spike(1)
        with pytest.raises(ValueError, match=rf"The phases are {', '.join(names)}\.$"):
            recording.phase("")
    assert {phase for _, phase in peaks(tmp_path)} == set(names)


@pytest.mark.parametrize("by_hand", [False, True])
def test_two_optimizers_and_a_closure_make_one_step(tmp_path, by_hand):
    with lightning_memprof.record(tmp_path) as recording:
        model = Net()
        first, second = torch.optim.SGD(model.parameters()), torch.optim.LBFGS(model.parameters(), max_iter=2)

        def closure():
            (loss := model(torch.ones(2, 8))).backward()
            return loss

        for _ in range(4):
            closure()
            first.step()
            second.step(closure)
            if by_hand:
                recording.step()
    assert merge(tmp_path)["ranks"][0]["steps"] == 4
    assert peaks(tmp_path)[2, "optimizer"] == 0


def sgd_by_hand(model):
    model(torch.ones(2, 8)).backward()


def a_new_optimizer(model):
    sgd_by_hand(model)
    torch.optim.SGD(model.parameters()).step()


def a_step_that_raises_first(model):
    optimizer = vars(model).setdefault("optimizer", torch.optim.SGD(model.parameters()))
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    sgd_by_hand(model)
    optimizer.step()


def an_optimizer_inside_backward(model):
    optimizer = torch.optim.SGD(model.parameters())
    with model.layer.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step()):
        sgd_by_hand(model)


@pytest.mark.parametrize(
    "step", [sgd_by_hand, a_new_optimizer, a_step_that_raises_first, an_optimizer_inside_backward]
)
def test_steps_are_counted_with(tmp_path, step):
    with lightning_memprof.record(tmp_path):
        model = Net()
        if step is a_new_optimizer:
            model.first = torch.optim.SGD(model.parameters())
        for _ in range(4):
            step(model)
    assert merge(tmp_path)["ranks"][0]["steps"] == 4
    assert device(merge(tmp_path))["peak"]["phase"] == "backward"


def test_a_loop_with_no_step_says_so_and_its_oom_names_the_holder(tmp_path):
    kept = []
    with pytest.raises(RuntimeError), lightning_memprof.record(tmp_path):  # noqa: PT012
        kept += [torch.ones(MIB) for _ in range(8)]
        planted.spike(1 << 30)
    report = merge(tmp_path)
    assert found(report, "oom")["holder"] == "kept[*]"
    assert any("made no step" in note for note in report["ranks"][0]["notes"])


@pytest.mark.gpu
def test_a_plain_loops_upload_is_its_batch_and_its_item_is_hidden(tmp_path):
    with lightning_memprof.record(tmp_path):
        model = Net().cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(6):
            batch = torch.ones(MIB, 8).cuda()
            (loss := model(batch[:2])).backward()
            optimizer.step()
            loss.item()  # item
    assert_at(only_warning(merge(tmp_path), "hidden-transfer"), __file__, "item")


def test_an_exception_passes_through_and_is_the_status(tmp_path, capsys):
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"), lightning_memprof.record(tmp_path):
        planted.spike(1 << 30)
    report = merge(tmp_path)
    assert (report["ranks"][0]["status"], found(report, "oom")["bytes"]) == ("oom", 1 << 50)
    assert "error: oom" in capsys.readouterr().err


def test_a_compiled_model_is_compiled_as_often_as_without(tmp_path):
    graphs = []

    def train():
        torch.compiler.reset()
        model = torch.compile(Net(), backend=lambda graph, _: graphs.append(graph) or graph)
        optimizer = torch.optim.SGD(model.parameters())
        for batch in planted.loader(3):
            model(batch).backward()
            optimizer.step()

    with lightning_memprof.record(tmp_path):
        train()
    assert (len(graphs), merge(tmp_path)["ranks"][0]["steps"]) == (1, 3)


def test_trainers_inside_record_once_and_know_the_lines_of_older_blocks(tmp_path, capsys):
    with lightning_memprof.record(tmp_path / "outer"), lightning_memprof.record(tmp_path / "inner"):
        loaded = torch.ones(16 * MIB)  # loaded
        planted.trainer(tmp_path / "own").fit(planted.Tiny(), planted.loader(4))
        planted.L.Trainer(accelerator="cpu", logger=False).test(
            planted.Tiny(), planted.loader(2), verbose=False
        )
    del loaded
    assert [folder.name for folder in tmp_path.iterdir()] == ["outer"]
    assert capsys.readouterr().err.count("Full report") == 2
    report = merge(tmp_path)
    (rank,) = report["ranks"]
    assert [stage["stage"] for stage in rank["stages"]] == ["script", "fit", "script", "test", "script"]
    assert (rank["steps"], report["run"]["other_runs"]) == (4, [])
    left = only_warning(report, "leftover")
    assert_at(left, __file__, "loaded")
    assert (left["holder"], left["bytes"]) == ("loaded", 64 * MIB)
    assert row_at(device(report)["lines"], __file__, "loaded")["allocated_bytes"] == 64 * MIB
    assert row_at(device(report)["peak"]["by_line"], __file__, "loaded")["bytes"] == 64 * MIB


def test_a_bad_folder_raises_at_once():
    with pytest.raises(TypeError, match="dirpath"):
        lightning_memprof.record(3)
