"""Jobs with known traces, and checks of a trace against truths that do not come from it."""

import lightning as L
import planted
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from product import MIB, table
from torch import nn

from lightning_memprof import _native

WORST_STEP = 4


class Layered(planted.Tiny):
    """Its worst step, and its second validation batch, each have a spike."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(4)))

    def training_step(self, batch, batch_idx):
        hidden = self.blocks(self.layer(batch).repeat(256, 32))  # layers
        if batch_idx == WORST_STEP:
            torch.empty(24 * MIB, dtype=torch.uint8, device=self.device)  # worst step
        return hidden.square().mean()

    def validation_step(self, batch, batch_idx):
        planted.spike(3 if batch_idx == 1 else 1, self.device)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Starved(Layered):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if batch_idx == 3:
            torch.empty(1 << 50, dtype=torch.uint8, device=self.device)  # too much
        return loss


def fit(folder, model=None, steps=6, **options):
    trainer = planted.trainer(folder, **options)
    trainer.fit(model or Layered(), planted.loader(steps), planted.loader(3))
    return folder


def by_role(folder, device="cpu"):
    return {row["role"]: row for row in table(folder, "traces") if row["device"] == device}


def rewrite(folder, change):
    """Calls `change` with each trace, and writes what it leaves in the place of the recording's."""
    (file,) = folder.glob("**/traces-*.parquet")
    found = pq.ParquetFile(file).read()
    rows = found.to_pylist()
    for row in rows:
        change(row)
    changed = pa.Table.from_pylist(rows, found.schema).replace_schema_metadata(
        {"memprof.format_version": "1"}
    )
    pq.write_table(changed, file, compression="zstd")


def totals(trace):
    """After each event, from the blocks alone."""
    made = {event["block"] for event in trace["events"] if event["action"] in ("allocate", "adopt")}
    total = sum(
        block["bytes"] * block["count"] for index, block in enumerate(trace["blocks"]) if index not in made
    )
    for event in trace["events"]:
        if event["block"] is not None:
            total += trace["blocks"][event["block"]]["bytes"] * (-1 if event["action"] == "free" else 1)
        yield total


def assert_has_the_recorded_peak(folder, trace):
    assert list(totals(trace)) == [event["total_bytes"] for event in trace["events"]]
    phases = {event["phase"] for event in trace["events"]}
    rows = [
        row
        for row in table(folder, "phases")
        if row["phase"] in phases
        and all(row[key] == trace[key] for key in ("segment", "device", "step", "validation_batch"))
    ]
    assert max(totals(trace)) == trace["peak_bytes"] == max(row["peak_bytes"] for row in rows)


def assert_the_model_replays(trace, settings):
    """From the trace alone, the model of torch's allocator gives each block and the reserve after it."""
    model = _native.AllocatorModel(settings, tuple(map(int, torch.__version__.split(".")[:2])), None)
    made = {event["block"] for event in trace["events"] if event["action"] == "allocate"}
    model.restore(
        [
            ((each["address"], each["bytes"], each["stream"]), each["small"], each["expandable"], (0, 0))
            for each in trace["segments"]
        ],
        [(each["address"], each["bytes"]) for index, each in enumerate(trace["blocks"]) if index not in made],
    )
    for event in (event for event in trace["events"] if event["action"] != "phase"):
        block = trace["blocks"][event["block"]]
        if event["action"] == "allocate":
            got = model.allocate(
                event["requested_bytes"] or block["bytes"], event["stream"], block["address"]
            )
            assert got == (block["address"], block["bytes"])
        else:
            model.free(block["address"])
        assert model.totals()[:2] == (event["total_bytes"], event["reserved_bytes"])


def _map(ranges, address, size):
    """Adds pages to an expandable segment's mapped ranges, which are sizes by address."""
    start = next((start for start, length in ranges.items() if start + length == address), address)
    ranges[start] = address - start + size + ranges.pop(address + size, 0)


def _unmap(ranges, address, size):
    start = max(start for start in ranges if start <= address)
    end = start + ranges.pop(start)
    for first, last in ((start, address), (address + size, end)):
        if first < last:
            ranges[first] = last - first


class TorchHistory(L.Callback):
    """torch's own record of the allocator's events on GPU 0, with each training batch's place in it."""

    def __enter__(self):
        planted.empty_gpu()
        self.segments = {each["address"]: each["total_size"] for each in torch.cuda.memory_snapshot()}
        self.batches = []
        torch.cuda.memory._record_memory_history(context=None)
        return self

    def __exit__(self, *_):
        self.entries = self.read()
        torch.cuda.memory._record_memory_history(None)

    @staticmethod
    def read():
        actions = ("alloc", "free_requested", "segment_alloc", "segment_free", "segment_map", "segment_unmap")
        return [
            each for each in torch.cuda.memory._snapshot()["device_traces"][0] if each["action"] in actions
        ]

    def on_train_batch_start(self, *_):
        self.batches.append([len(self.read())])

    def on_train_batch_end(self, *_):
        self.batches[-1].append(len(self.read()))

    def assert_equals(self, trace):
        """Returns how many events were compared."""
        ours = []
        for event in (event for event in trace["events"] if event["action"] != "phase"):
            block = trace["blocks"][event["block"]]
            size = event["requested_bytes"] or block["bytes"]
            ours.append(
                (block["address"], *((size, event["stream"]) if event["action"] == "allocate" else ()))
            )
        places = [
            index for index, each in enumerate(self.entries) if not each["action"].startswith("segment")
        ]
        theirs = [
            # A request below 512 bytes is recorded as its block.
            (each["addr"], *((max(each["size"], 512), each["stream"]) if each["action"] == "alloc" else ()))
            for each in map(self.entries.__getitem__, places)
        ]
        # A step has all of its batch, and a few events on each side.
        first, end = (sum(place < edge for place in places) for edge in self.batches[trace["step"]])
        starts = range(max(0, end - len(ours)), first + 1)
        start = next((start for start in starts if theirs[start : start + len(ours)] == ours), first)
        assert start in starts
        assert ours == theirs[start : start + len(ours)]
        if trace["segments"] is not None:
            segments = dict(self.segments)
            for each in self.entries[: places[start - 1] if start else 0]:
                if each["action"] == "segment_alloc":
                    segments[each["addr"]] = each["size"]
                elif each["action"] == "segment_free":
                    del segments[each["addr"]]
                elif each["action"] == "segment_map":
                    _map(segments, each["addr"], each["size"])
                elif each["action"] == "segment_unmap":
                    _unmap(segments, each["addr"], each["size"])
            assert {each["address"]: each["bytes"] for each in trace["segments"]} == segments
        return len(ours)
