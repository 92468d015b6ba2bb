"""On a real GPU, the job runs as it would alone beside graphs, sharding and torch's own history."""

import json

import planted
import pytest
import torch
from product import MIB, assert_peak_adds_up, device, merge, row_at, run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("empty_gpu")]


# FSDP reuses a block once its other streams are done, so its reserve depends on how busy the card is.
@pytest.mark.hardware
@pytest.mark.parametrize(
    "case", ["eager", "graphed", "captured", "reduce-overhead", pytest.param("fsdp", marks=pytest.mark.alone)]
)
def test_the_weights_and_torchs_peak_counters_are_those_of_an_unprofiled_process(tmp_path, case):
    def outcome(*folder):
        done = run("unharmed_on_gpu.py", case, *folder, env={"CUBLAS_WORKSPACE_CONFIG": ":4096:8"})
        return json.loads(done.stdout.splitlines()[-1])

    profiled = outcome(tmp_path)
    assert profiled == outcome()
    report = merge(tmp_path)
    assert (report["ranks"][0]["status"], report["ranks"][0]["steps"]) == ("finished", 8)
    gpu = device(report)
    assert (gpu["device"], gpu["source"]) == ("cuda:0", "tap")
    assert_peak_adds_up(gpu["peak"])
    # Inductor resets torch's counter when it times kernels, and then that is only a lower bound.
    assert gpu["peak"]["bytes"] >= profiled["peak"]
    assert gpu["peak"]["bytes"] == profiled["peak"] or case == "reduce-overhead"


def test_torchs_memory_history_and_the_tap_both_see_every_block(tmp_path):
    class Model(planted.Tiny):
        def training_step(self, batch, batch_idx):
            planted.spike(64, "cuda")
            return super().training_step(batch, batch_idx)

    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        planted.trainer(tmp_path, accelerator="cuda", profiler="memlab").fit(Model(), planted.loader(6))
        trace = torch.cuda.memory._snapshot()["device_traces"][0]
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)
    spikes = [event for event in trace if (event["action"], event["size"]) == ("alloc", 64 * MIB)]
    assert [any(frame["name"] == "spike" for frame in event["frames"]) for event in spikes] == [True] * 6
    gpu = device(merge(tmp_path))
    assert row_at(gpu["lines"], planted.__file__, "spike")["allocated_bytes"] == 6 * 64 * MIB
    assert gpu["peak"]["bytes"] == torch.cuda.max_memory_allocated()
