"""Which steps are traced, and that each trace is its step's."""

import time
from collections import Counter

import planted
import pyarrow as pa
import pytest
import torch
import traces
from product import MIB, cli, device, line_of, merge, start, table
from verdicts import on_each_device

import lightning_memprof
from lightning_memprof._core.recorder import SegmentRecorder
from lightning_memprof._core.repeats import Repeat
from lightning_memprof._probes import segments
from lightning_memprof._time_budget import TimeBudget


def name(accelerator):
    return "cpu" if accelerator == "cpu" else "cuda:0"


def line_at(folder, site):
    (row,) = [row for row in table(folder, "sites") if row["site"] == site]
    return row["line"]


@on_each_device
def test_the_chosen_steps_are_traced_to_the_byte(tmp_path, accelerator):
    kept = traces.by_role(traces.fit(tmp_path, accelerator=accelerator), name(accelerator))
    assert {role: (trace["step"], trace["validation_batch"]) for role, trace in kept.items()} == {
        "first": (0, None),
        "steady": (2, None),
        "worst": (traces.WORST_STEP, None),
        "evaluation": (5, 1),
    }
    for trace in kept.values():
        traces.assert_has_the_recorded_peak(tmp_path, trace)
        assert trace["cut_events"] == 0
    worst = kept["worst"]
    opened = [event["phase"] for event in worst["events"] if event["action"] == "phase"]
    assert opened == ["data", "transfer", "forward", "backward", "optimizer", "between"]
    assert 0 < worst["events"][-1]["elapsed_us"] < 60_000_000

    peak = device(merge(tmp_path))["peak"]
    at = [event["total_bytes"] for event in worst["events"]].index(peak["bytes"])
    spike = worst["events"][at]
    assert spike["requested_bytes"] == 24 * MIB
    assert line_at(tmp_path, spike["site"]) == line_of(traces.__file__, "worst step")
    gone = {event["block"] for event in worst["events"][:at] if event["action"] == "free"}
    to_come = {event["block"] for event in worst["events"][at + 1 :] if event["action"] == "allocate"}
    categories = Counter()
    for index, block in enumerate(worst["blocks"]):
        if index not in gone | to_come:
            categories[block["category"]] += block["bytes"]
    assert categories == peak["by_category"]
    assert {
        "name": "blocks.3.0.weight",
        "module": "blocks.3.0",
        "shape": [256, 256],
        "dtype": "float32",
    } in worst["owners"]


@on_each_device
def test_the_step_that_ran_out_of_memory_is_on_disk_before_the_job_ends(tmp_path, accelerator, monkeypatch):
    close, on_disk = SegmentRecorder.close, []

    def look_first(*arguments):
        on_disk.extend(pa.table(lightning_memprof.load(tmp_path).tables["traces"]).to_pylist())
        close(*arguments)

    monkeypatch.setattr(SegmentRecorder, "close", look_first)
    with pytest.raises(RuntimeError, match="memory"):
        traces.fit(tmp_path, traces.Starved(), accelerator=accelerator)
    (early,) = [row for row in on_disk if row["role"] == "oom"]
    for trace in (early, traces.by_role(tmp_path, name(accelerator))["oom"]):
        (failure,) = [event for event in trace["events"] if event["action"] == "fail"]
        assert (trace["step"], failure["phase"], failure["requested_bytes"]) == (3, "forward", 1 << 50)
        assert line_at(tmp_path, failure["site"]) == line_of(traces.__file__, "too much")
        traces.assert_has_the_recorded_peak(tmp_path, trace)


def test_a_killed_job_has_the_traces_of_the_steps_that_ended(tmp_path):
    with start("killed.py", tmp_path) as job:
        try:
            assert job.stdout.readline() == "hanging\n"
            time.sleep(2)
        finally:
            job.kill()
    kept = {
        row["role"]: row for row in pa.table(lightning_memprof.load(tmp_path).tables["traces"]).to_pylist()
    }
    # Each step keeps 4 MiB more, and step 5 never ended. An earlier worst step may not have been replaced.
    step = kept["worst"]["step"]
    assert 2 <= step <= 4
    assert {role: max(traces.totals(kept[role])) // MIB for role in ("first", "worst")} == {
        "first": 4,
        "worst": 4 * (step + 1),
    }
    assert (
        f"step {step} (worst"
        in cli("export", tmp_path, "--format", "perfetto", "-o", tmp_path / "step").stderr
    )


def test_a_peak_in_setup_has_a_trace(tmp_path):
    class Loads(planted.Tiny):
        def configure_optimizers(self):
            planted.spike(8)
            return super().configure_optimizers()

    trace = traces.by_role(traces.fit(tmp_path, Loads(), steps=2))["outside"]
    assert max(traces.totals(trace)) == device(merge(tmp_path))["peak"]["bytes"] > 8 * MIB


def test_a_stage_that_does_not_train_has_traces_of_its_batches(tmp_path):
    planted.trainer(tmp_path).validate(traces.Layered(), planted.loader(5), verbose=False)
    kept = traces.by_role(tmp_path)
    assert {role: trace["step"] for role, trace in kept.items()} == {"first": 0, "steady": 2, "worst": 1}
    traces.assert_has_the_recorded_peak(tmp_path, kept["worst"])


def test_a_brief_stage_in_a_loop_is_traced_ever_more_rarely(tmp_path, monkeypatch):
    monkeypatch.setattr(Repeat, "is_brief", lambda repeat: repeat.is_routine)
    model, trainer = planted.Tiny(), planted.trainer(tmp_path)
    for _ in range(10):
        trainer.validate(model, planted.loader(1), verbose=False)
    rows = pa.table(lightning_memprof.load(tmp_path).tables["traces"])
    assert set(rows["segment"].to_pylist()) == {0, 1, 2, 3, 7}


@pytest.mark.gpu
def test_segments_are_listed_only_when_they_have_changed(tmp_path, monkeypatch):
    snapshot, update, taken = torch.cuda.memory_snapshot, segments.Segments.update, []

    def counting_update(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "memory_snapshot", lambda: taken.append(1) or snapshot())
            update(*arguments)

    monkeypatch.setattr(segments.Segments, "update", counting_update)
    monkeypatch.setattr(segments, "_budget", TimeBudget(0.005, 0.1))
    planted.trainer(tmp_path, accelerator="cuda").predict(
        planted.Tiny(), planted.loader(1), return_predictions=False
    )
    assert len(taken) == 0
    traces.fit(tmp_path, planted.Tiny(), steps=30, accelerator="cuda")
    assert 1 <= len(taken) <= 3
