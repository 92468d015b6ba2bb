"""Planted sizes on a real GPU."""

import planted
import pytest
import torch
from product import MIB, QUIET, assert_peak_adds_up, device, labelled, merge, row_at, table

from lightning_memprof import MemProfCallback
from lightning_memprof._probes import gpus

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("empty_gpu")]


def fit(folder, model, **options):
    planted.trainer(folder, accelerator="cuda", **options).fit(model, planted.loader())
    return merge(folder)


def test_each_phase_has_the_peak_and_net_that_torch_measures(tmp_path):
    truth = {}

    class Measured(planted.Tiny):
        def begin(self):
            torch.cuda.reset_peak_memory_stats()
            self.opening = torch.cuda.memory_allocated()

        def end(self, phase):
            net = torch.cuda.memory_allocated() - self.opening
            truth[self.step, phase] = (torch.cuda.max_memory_allocated(), net)
            self.begin()

        def on_train_batch_start(self, batch, batch_idx):
            self.step = batch_idx
            self.begin()

        def training_step(self, batch, batch_idx):
            wide = self.layer(batch).repeat(100_000 * (batch_idx + 1), 1)
            return wide.sin().square().mean()

        def on_before_zero_grad(self, optimizer):
            self.end("forward")

        def on_before_optimizer_step(self, optimizer):
            self.end("backward")

    fit(tmp_path, Measured(), precision="16-mixed")
    rows = [row for row in table(tmp_path, "phases") if row["device"] == "cuda:0"]
    recorded = {(row["step"], row["phase"]): (row["peak_bytes"], row["net_bytes"]) for row in rows}
    assert len(truth) == 8
    assert {key: recorded[key] for key in truth} == truth


def test_memory_from_before_the_recording_is_in_the_peak(tmp_path):
    earlier = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    before = torch.cuda.memory_allocated()
    peak = device(fit(tmp_path, planted.Tiny()))["peak"]
    assert peak["bytes"] == torch.cuda.max_memory_allocated()
    assert peak["by_category"]["before_recording"] == before >= earlier.numel()
    assert_peak_adds_up(peak)


def test_autograds_thread_is_booked_to_what_began_backward(tmp_path):
    class Automatic(planted.Tiny):
        def training_step(self, batch, batch_idx):
            return self.layer.bias[:1].expand(16 * MIB).sin().sum()

    class Manual(Automatic):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.manual_backward(loss)  # backward

    # The gradient of `sin` takes a cosine and a product, of 64 MiB each.
    assert (
        labelled(device(fit(tmp_path / "a", Automatic()))["peak"]["by_line"], "backward")["bytes"] // MIB
        == 128
    )
    assert (
        row_at(device(fit(tmp_path / "m", Manual()))["peak"]["by_line"], __file__, "backward")["bytes"] // MIB
        == 128
    )


@pytest.mark.hardware
def test_a_cudnn_workspace_is_a_temporary_of_its_convolution(tmp_path):
    class Convolving(planted.Tiny):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(64, 64, 3, padding=1)
            self.register_buffer("images", torch.ones(64, 64, 112, 112))

        def training_step(self, batch, batch_idx):
            torch.cuda.reset_peak_memory_stats()
            self.output = self.conv(self.images).detach()  # convolution
            self.workspace = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            return super().training_step(batch, batch_idx)

    model = Convolving()
    peak = device(fit(tmp_path, model, max_steps=1))["peak"]
    scratch = [block for block in peak["largest_blocks"] if block["category"] == "temporaries"]
    assert model.workspace > 16 * MIB
    assert sum(block["bytes"] * block["count"] for block in scratch) == model.workspace
    assert row_at(scratch[:1], __file__, "convolution")["module"] == "conv"


def test_without_the_tap_only_a_rising_peak_is_exact(tmp_path):
    class Spiking(planted.Tiny):
        def training_step(self, batch, batch_idx):
            planted.spike(512 if batch_idx == 2 else 1, "cuda")
            return super().training_step(batch, batch_idx)

    options = {"accelerator": "cuda", "devices": 1, "max_epochs": 1, "logger": False}
    planted.L.Trainer(callbacks=[MemProfCallback(tmp_path, tap=False)], **options, **QUIET).fit(
        Spiking(), planted.loader()
    )
    gpu = device(merge(tmp_path))
    assert gpu["source"] == "counters"
    assert [gpu["peak"][key] for key in ("bytes", "step", "phase")] == [
        torch.cuda.max_memory_allocated(),
        2,
        "forward",
    ]
    assert gpu["phases"]["backward"]["peak_bytes"] is None


def test_running_out_of_memory_is_the_status_and_is_counted(tmp_path):
    class Greedy(planted.Tiny):
        def training_step(self, batch, batch_idx):
            planted.spike(1 << 20 if batch_idx == 2 else 1, "cuda")
            return super().training_step(batch, batch_idx)

    with pytest.raises(torch.cuda.OutOfMemoryError):
        fit(tmp_path, Greedy())
    report = merge(tmp_path)
    assert (report["ranks"][0]["status"], report["ranks"][0]["steps"]) == ("oom", 2)
    stats = torch.cuda.memory_stats()
    assert device(report)["allocator"]["ooms"] == stats["num_ooms"] > 0
    assert device(report)["allocator"]["retries"] == stats["num_alloc_retries"]


@pytest.mark.hardware
def test_the_driver_gives_the_uuid_that_torch_does():
    assert gpus.uuid_from_driver(0) == str(torch.cuda.get_device_properties(0).uuid)
