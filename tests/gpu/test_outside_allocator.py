"""GPU memory that grows outside torch's allocator gets its line and its holder."""

import ctypes
import time

import planted
import pytest
import torch
from product import MIB, device, free_port, line_of, merge, start, table
from verdicts import assert_at, assert_healthy, found, only_warning, serious

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("empty_gpu")]
STEPS, EACH = 60, 16 * MIB


class Working(planted.Tiny):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.work(self)
        time.sleep(0.02)
        return loss


def fit(folder, work):
    planted.trainer(folder, accelerator="cuda").fit(Working(work), planted.loader(STEPS))
    return merge(folder)


def assert_growth(report, mark, holder):
    growth = only_warning(report, "outside-allocator")
    assert_at(growth, __file__, mark)
    assert (growth["kind"], growth["holder"]) == ("growing", holder)
    assert growth["bytes"] == pytest.approx(STEPS * EACH, rel=0.2)
    assert growth["figures"]["bytes_per_step"] == pytest.approx(EACH, rel=0.2)
    return growth


@pytest.fixture
def runtime():
    return ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}")


@pytest.fixture
def cuda_malloc(runtime):
    """The addresses are written into an array, where no search can tell them from other bytes."""
    addresses = (ctypes.c_void_p * STEPS)()

    def allocate(step):
        slot = ctypes.byref(addresses, step * ctypes.sizeof(ctypes.c_void_p))
        assert runtime.cudaMalloc(slot, ctypes.c_size_t(EACH)) == 0  # cudaMalloc
        return addresses[step]

    yield allocate
    for address in addresses:
        runtime.cudaFree(ctypes.c_void_p(address))


@pytest.mark.alone
def test_cuda_malloc_with_no_holder(tmp_path, cuda_malloc):
    assert_growth(fit(tmp_path, lambda model: cuda_malloc(model.global_step)), "cudaMalloc", None)


@pytest.mark.alone
def test_cuda_malloc_whose_pointers_are_kept(tmp_path, cuda_malloc):
    def work(model):
        pointer = cuda_malloc(model.global_step)
        model.kept.append(pointer)  # pointers

    growth = assert_growth(fit(tmp_path, work), "cudaMalloc", "model.kept[*]")
    assert f"test_outside_allocator.py:{line_of(__file__, 'pointers')}" in growth["message"]


@pytest.mark.alone
def test_cuda_malloc_and_cuda_free(tmp_path, runtime):
    def work(_):
        pointer = ctypes.c_void_p()
        assert runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(EACH)) == 0
        assert runtime.cudaFree(pointer) == 0

    assert_healthy(fit(tmp_path, work), "outside-allocator")
    assert [row for row in table(tmp_path, "outside_holders") if row["device"] != "cpu"] == []


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy")
    yield cupy
    planted.empty_gpu()
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.hardware
@pytest.mark.alone
def test_cupy_arrays_that_are_kept(tmp_path, cupy):
    def work(model):
        scores = cupy.zeros(EACH, dtype=cupy.uint8)  # cupy
        model.kept.append(scores)

    assert_growth(fit(tmp_path, work), "cupy", "model.kept[*]")


@pytest.mark.hardware
@pytest.mark.alone
def test_cupy_arrays_that_go_back_to_their_pool(tmp_path, cupy):
    assert_healthy(fit(tmp_path, lambda _: cupy.zeros(EACH, dtype=cupy.uint8)), "outside-allocator")


@pytest.mark.hardware
def test_page_locked_copies_that_are_kept_are_a_host_leak(tmp_path):
    def work(model):
        scores = torch.zeros(2 * MIB, dtype=torch.uint8, device="cuda")
        model.kept.append(scores.to("cpu", non_blocking=True))  # pinned

    report = fit(tmp_path, work)
    # The copy to the host is a fault of its own.
    assert {finding["code"] for finding in serious(report)} == {"host-leak", "hidden-transfer"}
    leak = found(report, "host-leak")
    assert_at(leak, __file__, "pinned")
    assert (leak["holder"], leak["bytes"]) == ("model.kept[*]", pytest.approx(STEPS * 2 * MIB, rel=0.2))


@pytest.mark.hardware
def test_the_ledger_has_nccls_share_where_nccl_can_say(tmp_path):
    shared = {
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "MASTER_PORT": free_port(),
        "LIGHTNING_MEMPROF_RUN_ID": "run",
    }
    # NCCL only lets two ranks share a card if it takes them for two hosts.
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    ranks = [
        start("nccl_ranks.py", tmp_path, env=shared | {"RANK": str(rank), "NCCL_HOSTID": f"node{rank}"})
        for rank in range(2)
    ]
    outputs = [rank.communicate() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    report = merge(tmp_path)
    for rank, (stdout, _) in enumerate(outputs):
        ledger = device(report, rank)["ledger"]
        assert str(ledger["nccl"]) == stdout.split()[-1]
        assert (ledger["nccl"] or 0) < ledger["context_and_libraries"]
    assert [each["message"] for each in report["findings"] if each["kind"] == "growing"] == []
