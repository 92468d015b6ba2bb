"""GPT-2's traces: their events against torch's history, their peak and size. `-s` prints the figures."""

import os
import pickle

import planted
import pytest
import torch
import traces
import workloads
from product import cli, device, merge

pytestmark = [pytest.mark.gpu, pytest.mark.hardware]

# The simulated GPU has little memory. With these, the events are as many and only their sizes differ.
NARROW = {"length": 16, "n_embd": 48, "vocab_size": 256} if "SIMULATED_GPU_STATE" in os.environ else {}


def test_gpt2(tmp_path):
    model = workloads.GPT2(batch_size=4, **NARROW)
    with traces.TorchHistory() as history:
        trainer = planted.trainer(tmp_path, [history], accelerator="cuda", precision="bf16-mixed")
        trainer.fit(model, workloads.repeat(model.make_batch(), 5))
        torchs_peak = torch.cuda.max_memory_allocated()

    kept = traces.by_role(tmp_path, "cuda:0")
    on_disk = sum(file.stat().st_size for file in tmp_path.glob("**/traces-*.parquet"))
    print(f"\ntorch {torch.__version__}: peak {torchs_peak:,} bytes, traces {on_disk:,} bytes on disk")
    for role, trace in kept.items():
        requests = [event for event in trace["events"] if event["action"] == "allocate"]
        print(
            f"{role}: step {trace['step']}, {len(trace['events']):,} events, "
            f"peak {trace['peak_bytes']:,}, {trace['segments'] and len(trace['segments'])} segments; of "
            f"{len(requests):,} requests, {sum(event['stream'] is not None for event in requests):,} have a "
            f"stream and {sum(event['requested_bytes'] is not None for event in requests):,} a size"
        )

    assert set(kept) == {"first", "steady", "worst"}
    assert max(trace["peak_bytes"] for trace in kept.values()) == torchs_peak
    assert device(merge(tmp_path))["peak"]["bytes"] == torchs_peak
    assert on_disk < 1_000_000
    for role, trace in kept.items():
        traces.assert_has_the_recorded_peak(tmp_path, trace)
        print(f"{role}: {history.assert_equals(trace):,} events equal torch's")
    assert kept["steady"]["segments"] is not None

    exported = cli(
        "export", tmp_path, "--format", "snapshot", "--trace", "steady", "-o", tmp_path / "snapshot"
    )
    print(exported.stderr)
    segments = pickle.loads((tmp_path / "snapshot").read_bytes())["segments"]
    assert (
        sum(segment["total_size"] for segment in segments) == kept["steady"]["events"][-1]["reserved_bytes"]
    )
