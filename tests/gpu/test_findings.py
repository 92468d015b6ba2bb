"""The diagnoses that need CUDA."""

import ctypes
import subprocess
import sys
import time

import planted
import product
import pytest
import torch
from product import MIB, SCENARIOS, assert_peak_adds_up, device, line_of, merge, run
from verdicts import assert_at, assert_healthy, found, only_warning

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("empty_gpu")]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


class Working(planted.Tiny):
    def __init__(self, work):
        super().__init__()
        self.work, self.table = work, torch.ones(MIB)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.work(self, loss)
        return loss


def fit(folder, work, steps=8, **options):
    planted.trainer(folder, accelerator="cuda", **options).fit(Working(work), planted.loader(steps))
    return merge(folder)


def block(mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")


def item(model, loss):
    loss.item()  # item


def to_host(model, loss):
    block(4).cpu()  # to_host


def table(model, loss):
    model.table.to(model.device)  # table


@pytest.mark.parametrize(("work", "up", "down"), [(item, 0, 4), (to_host, 0, 4 * MIB), (table, 4 * MIB, 0)])
def test_a_transfer_in_every_step(tmp_path, work, up, down):
    transfer = only_warning(fit(tmp_path, work), "hidden-transfer")
    assert_at(transfer, __file__, work.__name__)
    assert transfer["figures"] == {"to_device_bytes": up, "to_host_bytes": down, "waits": 1}
    assert ("register_buffer" in transfer["fix"]) == (work is table)


def test_a_kept_tensor_that_gets_ever_more_padding_does_not_grow(tmp_path):
    totals = []

    def refill_a_larger_hole(model, loss):
        model.kept = None
        torch.cuda.empty_cache()
        hole = torch.empty(4 * MIB + 4096 * len(totals), dtype=torch.uint8, device="cuda")
        fence = block(4)
        del hole
        model.kept = block(4)
        del fence
        totals.append(torch.cuda.memory_allocated())

    fit(tmp_path, refill_a_larger_hole, steps=12)
    assert totals[-1] - totals[-6] == 5 * 4096
    assert not product.table(tmp_path, "growth")


def test_the_progress_bars_wait_is_info(tmp_path):
    report = fit(
        tmp_path, lambda model, loss: model.log("loss", loss, prog_bar=True), enable_progress_bar=True
    )
    assert_healthy(report)
    assert "prog_bar" in found(report, "hidden-transfer")["fix"]


def test_the_batchs_upload_and_a_rare_copy_are_not_hidden(tmp_path):
    report = fit(tmp_path, lambda model, loss: model.global_step == 4 and loss.item())
    assert_healthy(report, "hidden-transfer")


@pytest.fixture
def cap():
    torch.cuda.set_per_process_memory_fraction(1000 * MIB / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def fragment(keep):
    def work(model, loss):
        if model.global_step == 2:
            block(600)
            model.kept = [block(16) for _ in range(4)][::2][:keep]
            block(620)  # again

    return work


@pytest.mark.usefixtures("cap")
def test_a_few_small_tensors_strand_a_large_segment(tmp_path):
    with pytest.raises(torch.cuda.OutOfMemoryError):
        fit(tmp_path, fragment(keep=2))
    report = merge(tmp_path)
    oom, fragmentation = found(report, "oom"), found(report, "fragmentation")
    assert oom["stack"][1]["line"] == line_of(__file__, "again")
    assert_peak_adds_up(device(report)["peak"])
    assert (oom["kind"], oom["bytes"]) == ("fragmentation", 620 * MIB)
    assert fragmentation["bytes"] == pytest.approx(568 * MIB, abs=60 * MIB)
    assert "expandable_segments:True" in fragmentation["fix"]


@pytest.mark.usefixtures("cap")
def test_a_large_cache_that_can_be_given_back(tmp_path):
    report = fit(tmp_path, fragment(keep=0))
    assert_healthy(report, "fragmentation")
    assert device(report)["allocator"]["peak_reserved_bytes"] >= 620 * MIB


@pytest.fixture
def neighbour():
    """Another process holds all of the card but 1.5 GiB, less its own context."""
    size = torch.cuda.mem_get_info()[0] - 1536 * MIB
    code = f"import torch; held = torch.empty({size // 4}, device='cuda'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, stderr=-3) as process:
        process.stdout.readline()
        yield process.pid, size


@pytest.mark.alone
def test_a_second_process_on_the_card(tmp_path, neighbour):
    pid, size = neighbour
    others = only_warning(fit(tmp_path / "fits", lambda *_: None), "outside-allocator")
    assert (others["kind"], others["holder"]) == ("other_processes", f"pid {pid}")
    assert size < others["bytes"] < size + 1024 * MIB
    with pytest.raises(torch.cuda.OutOfMemoryError):
        fit(tmp_path / "fails", lambda *_: block(2048))
    oom = found(merge(tmp_path / "fails"), "oom")
    assert (oom["kind"], oom["holder"], oom["bytes"]) == ("other_process", f"pid {pid}", 2048 * MIB)


@pytest.fixture
def cuda_malloc():
    runtime, held = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}"), []

    def allocate(mebibytes):
        held.append(ctypes.c_void_p())
        assert runtime.cudaMalloc(ctypes.byref(held[-1]), ctypes.c_size_t(mebibytes * MIB)) == 0

    yield allocate
    for pointer in held:
        runtime.cudaFree(pointer)


def test_a_library_that_calls_cuda_malloc_once(tmp_path, cuda_malloc):
    own = only_warning(
        fit(tmp_path, lambda model, _: model.global_step or cuda_malloc(2048)), "outside-allocator"
    )
    assert own["kind"] == "own"
    assert 2048 * MIB < own["bytes"] < 3072 * MIB


@pytest.mark.alone
def test_a_library_that_calls_cuda_malloc_in_every_step(tmp_path, cuda_malloc):
    growing = only_warning(
        fit(tmp_path, lambda *_: (cuda_malloc(16), time.sleep(0.25)), 32), "outside-allocator"
    )
    assert growing["kind"] == "growing"
    assert growing["figures"]["bytes_per_step"] == pytest.approx(16 * MIB, rel=0.15)


@two_gpus
def test_torch_load_with_no_map_location(tmp_path):
    run("two_gpus.py", tmp_path, "load")
    stray = found(merge(tmp_path), "stray-device")
    assert_at(stray, SCENARIOS / "two_gpus.py", "load")
    assert (stray["severity"], stray["ranks"], stray["holder"]) == ("warning", [1], "model.loaded")
    assert stray["figures"] == {"owner_rank": 0, "tensor_bytes": 64 * MIB}
    assert "map_location" in stray["fix"]


@two_gpus
def test_a_context_made_before_the_device_is_set(tmp_path):
    run("two_gpus.py", tmp_path, "early")
    stray = only_warning(merge(tmp_path), "stray-device")
    assert (stray["ranks"], stray["figures"]["tensor_bytes"]) == ([1], 0)
    assert stray["bytes"] > 200 * MIB


@two_gpus
@pytest.mark.parametrize("how", [pytest.param("never", marks=pytest.mark.thorough), "parallel"])
def test_no_stray(tmp_path, how):
    run("two_gpus.py", tmp_path, how)
    assert_healthy(merge(tmp_path), "stray-device")
