"""Memory on a GPU that is neither live tensors nor fragments, and GPUs that are measured in another way."""

import re
from pathlib import Path

import planted
import pytest
import torch
from product import MIB, cli, device, merge, run, table
from verdicts import assert_healthy, found

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("empty_gpu")]


class Working(planted.Tiny):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2:
            self.work(self)


def fit(folder, work=lambda _: None):
    planted.trainer(folder, accelerator="cuda").fit(Working(work), planted.loader())


@pytest.fixture
def cap():
    torch.cuda.set_per_process_memory_fraction(1000 * MIB / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def in_a_mem_pool(model):
    model.pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(model.pool):
        planted.spike(600, "cuda")


def in_a_graph(model):
    model.graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(model.graph):
        torch.empty(600 * MIB, dtype=torch.uint8, device="cuda").fill_(1)


@pytest.mark.usefixtures("cap")
@pytest.mark.parametrize(
    ("fill", "caught"),
    [
        (in_a_mem_pool, False),
        (in_a_mem_pool, True),
        pytest.param(in_a_graph, False, marks=pytest.mark.hardware),
    ],
)
def test_a_private_pool_is_no_fragmentation(tmp_path, fill, caught):
    def work(model):
        fill(model)
        try:
            planted.spike(500, "cuda")
        except torch.cuda.OutOfMemoryError:
            if not caught:
                raise

    if caught:
        fit(tmp_path, work)
    else:
        with pytest.raises(torch.cuda.OutOfMemoryError):
            fit(tmp_path, work)
    report = merge(tmp_path)
    oom = found(report, "oom")
    assert (oom["kind"], oom["severity"]) == ("private_pool", "info" if caught else "error")
    assert "600.0 MiB is free" in oom["message"]
    assert "fragmentation" not in [finding["code"] for finding in report["findings"]]


@pytest.mark.alone
def test_cuda_is_refused_what_torch_has_cached(tmp_path):
    def work(_):
        planted.spike(torch.cuda.mem_get_info()[0] // MIB - 200, "cuda")
        # This goes past torch's allocator, as a library's request does.
        torch.cuda.caching_allocator_enable(False)
        try:
            planted.spike(1000, "cuda")
        finally:
            torch.cuda.caching_allocator_enable(True)

    with pytest.raises(RuntimeError, match="CUDA error: out of memory"):
        fit(tmp_path, work)
    report = merge(tmp_path)
    oom = found(report, "oom")
    assert (report["ranks"][0]["status"], oom["kind"], oom["figures"]["step"]) == ("oom", "cache", 2)
    assert (oom["stack"][0]["function"], oom["device"]) == ("spike", "cuda:0")
    assert "empty_cache" in oom["fix"]


def test_the_room_on_a_board_with_unified_memory_includes_the_page_cache(tmp_path, monkeypatch):
    class Integrated:
        is_integrated = 1

        def __getattr__(self, name):
            return getattr(properties, name)

    properties = torch.cuda.get_device_properties(0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: Integrated())
    # The page cache has taken all but 10 MiB.
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (10 * MIB, 1 << 50))
    fit(tmp_path)
    (available,) = re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())
    *_, capacity = (row for row in table(tmp_path, "capacity") if row["device"] == "cuda:0")
    assert capacity["room_bytes"] == pytest.approx(int(available) * 1024, rel=0.2)
    assert not capacity["capped"]
    assert any("shares the host's memory" in note for note in merge(tmp_path)["ranks"][0]["notes"])


def test_lightnings_move_off_the_gpu_is_no_peak_on_the_cpu(tmp_path):
    class Heavy(Working):
        def __init__(self):
            super().__init__(lambda _: planted.spike(8))
            self.weight = torch.nn.Parameter(torch.empty(16 * MIB, device="cuda"))

    model = Heavy()
    planted.trainer(tmp_path, accelerator="cuda").fit(model, planted.loader())
    devices = {each["device"]: each for each in merge(tmp_path)["ranks"][0]["devices"]}
    gpu, cpu = devices["cuda:0"], devices["cpu"]
    assert model.weight.is_cpu
    assert (cpu["peak"]["bytes"] // MIB, cpu["peak"]["step"]) == (8, 2)
    moved = [row for row in gpu["transfers"] if row["label"] == "model_to_device" and row["phase"] != "setup"]
    assert [(row["bytes"] // MIB, row["active_steps"]) for row in moved] == [(64, 1)]


def test_without_the_caching_allocator_there_is_no_peak_of_zero(tmp_path):
    run("allocator_variables.py", tmp_path, env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    report = merge(tmp_path)
    assert (device(report)["device"], device(report)["peak"], device(report)["ledger"]) == (
        "cuda:0",
        None,
        None,
    )
    assert_healthy(report)
    text = " ".join(cli("merge", tmp_path).stdout.split())
    assert "The tensors on cuda:0 were not measured: torch's caching allocator is off" in text
    assert "peaks at" not in text


@pytest.mark.parametrize(
    "variables",
    [
        {"PYTORCH_ALLOC_CONF": "expandable_segments:True"},
        pytest.param(
            {
                "PYTORCH_ALLOC_CONF": "expandable_segments:True",
                "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64",
            },
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_the_allocators_settings_are_those_that_torch_has_read(tmp_path, variables):
    is_expandable = run("allocator_variables.py", tmp_path, env=variables).stdout.strip() == "True"
    settings = table(tmp_path, "settings")[-1]
    assert settings["expandable_segments"] == is_expandable
    assert variables.get(settings["allocator_variable"], "") == settings["allocator"]
