"""The memlab API on a stand-in for torch's CUDA statistics, from which the tap hears nothing.

The tap's part on a GPU is held against a model in rust/recorder/src/watch, and for real in tests/gpu.
"""

import pytest
import torch

from lightning_memprof.memlab import LineProfiler, MemReporter, _scan

PEAK = "allocated_bytes.all.peak"
# An older torch cannot flatten a key that is a tuple.
POOL = (0, 1) if torch.__version__ >= "2.16" else "0_1"


class Gpu:
    def __init__(self):
        self.stat = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
        self.ooms = self.resets = 0

    def change(self, *steps):
        for step in steps:
            self.stat["current"] += step
            self.stat["allocated" if step > 0 else "freed"] += abs(step)
            self.stat["peak"] = max(self.stat["peak"], self.stat["current"])

    def reset(self):
        self.stat["peak"] = self.stat["current"]
        self.resets += 1

    def stats(self):
        stat = self.stat
        if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            stat = stat | {"allocated": 0, "freed": 0}
        pools = {name: {"all": stat} for name in ("allocated_bytes", "active_bytes", "reserved_bytes")}
        return pools | {"num_ooms": self.ooms, "reserved_bytes_by_private_pools": {POOL: {"all": stat}}}


@pytest.fixture
def gpus(monkeypatch):
    both = [Gpu(), Gpu()]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda index: both[index].reset())
    monkeypatch.setattr(torch._C, "_cuda_memoryStats", lambda index: both[index].stats(), raising=False)
    monkeypatch.setattr(torch.cuda.memory, "is_initialized", lambda: True)
    return both


def work(gpu):
    gpu.change(900, -800)
    gpu.change(50, -50, 20, -20)
    gpu.ooms += 1


def column(profiler, name):
    return [row[name] for row in profiler.display(columns=[name]).rows]


def test_any_statistic_can_be_asked_for_afterwards_and_nothing_was_reset(gpus):
    with LineProfiler(work) as profiler:
        work(gpus[0])
    assert column(profiler, "reserved_bytes.all.current") == [0, 100, 100, 100]
    assert column(profiler, "reserved_bytes_by_private_pools.0_1.all.freed") == [0, 800, 70, 0]
    assert column(profiler, "num_ooms") == [0, 0, 0, 1]
    assert column(profiler, "net_bytes") == [0, 100, 0, 0]
    assert column(profiler, PEAK) == [0, 900, None, 100]
    assert gpus[0].resets == 0


def test_cuda_malloc_async_gives_bounds_until_a_peak_is_named(gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    with LineProfiler(work) as default:
        work(gpus[0])
    assert (column(default, PEAK), gpus[0].resets) == ([0, 900, None, None], 0)
    assert column(default, "allocated_bytes.all.allocated") == [None] * 4
    assert ">=100.00B" in str(default.display())
    assert f"cudaMallocAsync allocator does not report its blocks. For exact peaks, name {PEAK}" in str(
        default.display()
    )
    with LineProfiler(work, target_gpu=1, columns=[PEAK]) as named:
        work(gpus[1])
    assert (column(named, PEAK), gpus[0].resets) == ([0, 900, 150, 100], 0)


def test_the_reporter_has_only_a_total_from_cuda_malloc_async(gpus, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    gpus[0].change(2048)
    MemReporter().report(device=0)
    assert capsys.readouterr().out.splitlines()[-4:-1] == [
        "Saved by autograd or held inside torch, and not listed: 2.00K",
        "The allocated memory on cuda:0: 2.00K",
        "It cannot be listed by line: torch's cudaMallocAsync allocator does not report its blocks.",
    ]


def test_a_pluggable_allocator_is_not_asked(gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "pluggable")
    monkeypatch.setattr(torch._C, "_cuda_memoryStats", None)
    with LineProfiler(work) as profiler:
        work(gpus[0])
    assert column(profiler, PEAK) == [None] * 4
    assert "torch's pluggable allocator does not keep that figure" in str(profiler.display())


def test_cuda_is_not_started_and_may_start_inside_a_line(gpus, monkeypatch):
    def start():
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True), gpus[0].change(7)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    with LineProfiler(start, column) as profiler:
        column(profiler, PEAK)
        assert "torch had nothing there. Set the target to" in str(profiler.display())
        start()
    assert [row[PEAK] for row in profiler.display(start, [PEAK]).rows] == [0, 7]


def test_the_target_can_change_inside_a_function(gpus):
    def switch():
        gpus[0].change(1)
        profiler.target_gpu = torch.device("cuda:1")
        gpus[1].change(20)

    with LineProfiler(switch) as profiler:
        switch()
    assert [(row["device"], row["net_bytes"]) for row in profiler.display().rows] == [
        ("cuda:0", 0),
        ("cuda:0", 1),
        ("cuda:0", 0),
        ("cuda:1", 20),
    ]
    assert "+20.00B cuda:1" in str(profiler.display())


def test_the_reporter_takes_sizes_from_blocks_and_meets_torchs_total(gpus, monkeypatch, capsys):
    model = torch.nn.Linear(3, 3)
    model.register_buffer("imported", torch.ones(5))
    places = {id(model.weight): (1024, 36), id(model.bias): (4096, 12), id(model.imported): (1 << 20, 20)}
    blocks = [
        (512, "active_allocated"),
        (2560, "inactive"),
        (1024, "active_allocated"),
        (2048, "active_allocated"),
    ]
    segment = {
        "device": 1,
        "address": 1024,
        "blocks": [{"size": size, "state": state} for size, state in blocks],
    }

    def parts(tensor):
        return (
            [_scan.Part(tensor, "", torch.device("cuda:1"), *places[id(tensor)])]
            if id(tensor) in places
            else []
        )

    monkeypatch.setattr(_scan, "parts", parts)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: [segment])
    gpus[1].change(512 + 1024 + 2048)
    MemReporter(model).report()
    assert [
        " ".join(line.split()) for line in capsys.readouterr().out.splitlines()[2:-3] if line[0] != "-"
    ] == [
        "Storage on cuda:1",
        "weight (3, 3) 512.00B",
        "bias (3,) 1.00K",
        "imported (5,) 20.00B",
        "Total Tensors: 17 Used Memory: 1.52K",
        "Of that, memory that torch did not allocate: 20.00B",
        "Saved by autograd or held inside torch, and not listed: 2.00K",
        "The allocated memory on cuda:1: 3.50K",
    ]
