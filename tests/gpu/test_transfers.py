"""Copies and waits on a real GPU, against what torch.profiler sees."""

import json
from collections import Counter

import lightning as L
import planted
import pytest
import torch
import workloads
from product import MIB, QUIET, ROOT, cli, device, line_of, merge, run
from torch.profiler import record_function

from lightning_memprof import MemProfCallback

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("empty_gpu")]

STEPS = 6
KINDS = {"HtoD": "host_to_device", "DtoH": "device_to_host", "DtoD": "device_to_device"}
MARKS = ("item", "round trip", "nonzero", "table", "clone", "synchronize")


class Leaky(planted.Tiny):
    def __init__(self):
        super().__init__()
        self.table = torch.ones(MIB)

    def training_step(self, batch, batch_idx):
        output = self.layer(batch)
        wide = output.detach().repeat(1000, 1)
        with record_function("item"):
            output.sum().item()  # item
        with record_function("round trip"):
            wide.cpu().to(self.device)  # round trip
        with record_function("nonzero"):
            wide.nonzero()  # nonzero
        with record_function("table"):
            self.table.to(self.device)  # table
        with record_function("clone"):
            wide.clone()  # clone
        with record_function("synchronize"):
            torch.cuda._sleep(40_000_000)
            torch.cuda.synchronize()  # synchronize
        return output.sum()


def fit(folder, model, **options):
    planted.trainer(folder, accelerator="cuda", **options).fit(model, planted.loader(STEPS))
    return device(merge(folder))


def seen_by_torch(trace):
    """Counts and bytes by marked region and direction. A wait's direction is None."""
    events = json.loads(trace.read_text())["traceEvents"]
    regions = [event for event in events if event.get("cat") == "user_annotation" and event["name"] in MARKS]
    copies = {event["args"]["correlation"]: event for event in events if event.get("cat") == "gpu_memcpy"}
    counts, sizes = Counter(), Counter()
    for call in (event for event in events if event.get("cat") == "cuda_runtime"):
        for region in regions:
            if region["ts"] <= call["ts"] <= region["ts"] + region["dur"]:
                if copy := copies.get(call["args"].get("correlation")):
                    key = region["name"], KINDS[copy["name"].split()[1]]
                    counts[key] += 1
                    sizes[key] += copy["args"]["bytes"]
                elif call["name"].endswith("Synchronize"):
                    counts[region["name"], None] += 1
    return {key: (count, sizes[key]) for key, count in counts.items()}


@pytest.mark.hardware
def test_each_planted_line_has_the_counts_and_bytes_that_torch_profiler_sees(tmp_path):
    with torch.profiler.profile() as profile:
        gpu = fit(tmp_path, Leaky())
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    marks = {line_of(__file__, mark): mark for mark in MARKS}
    rows = {
        (marks[row["line"]], row["direction"]): row for row in gpu["transfers"] + gpu["waits"] if row["file"]
    }
    recorded = {key: (row["count"], row["bytes"]) for key, row in rows.items()}
    print(recorded, cli("traffic", tmp_path).stdout, sep="\n")
    assert recorded == seen_by_torch(tmp_path / "trace.json")
    assert recorded["item", "device_to_host"] == (STEPS, STEPS * 4)
    assert recorded["table", "host_to_device"] == (STEPS, STEPS * 4 * MIB)
    assert (
        recorded["round trip", "device_to_host"]
        == recorded["round trip", "host_to_device"]
        == (STEPS, STEPS * 64_000)
    )
    assert recorded["nonzero", None] == (STEPS, 0)
    assert {(row["phase"], row["steps"], row["batch_upload"]) for row in rows.values()} == {
        ("forward", STEPS, False)
    }
    # Forty million cycles take 20 ms at 2 GHz.
    assert 0.015 < rows["synchronize", None]["blocked_seconds"] / STEPS < 0.2


def test_a_clean_model_has_only_its_batch_and_lightnings_own(tmp_path):
    gpu = fit(tmp_path, planted.Tiny())
    assert [row for row in gpu["transfers"] + gpu["waits"] if row["file"]] == []
    (upload,) = [row for row in gpu["transfers"] if row["batch_upload"]]
    assert (upload["direction"], upload["count"], upload["bytes"]) == ("host_to_device", STEPS, STEPS * 64)
    crossing = [row for row in gpu["transfers"] if row["direction"] != "device_to_device"]
    # Lightning checks the loader's length with a tensor on the GPU.
    assert {row["label"] for row in crossing} == {"batch_to_device", "model_to_device", "dataloader"}
    text = cli("traffic", tmp_path).stdout
    print(text)
    assert "Apart from the batch, nothing is copied" in text


def test_lightnings_waits_have_named_causes(tmp_path):
    class Logging(planted.Tiny):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.log("loss", loss, prog_bar=True)
            self.log("number", 1.5)  # logs a number
            return loss

    logger = L.pytorch.loggers.CSVLogger(tmp_path)
    gpu = fit(
        tmp_path,
        Logging(),
        logger=logger,
        log_every_n_steps=2,
        enable_progress_bar=True,
        precision="16-mixed",
    )
    print(cli("traffic", tmp_path).stdout)
    waits = Counter()
    for row in gpu["waits"]:
        waits[row["label"] or (row["line"], row["via"])] += row["count"]
    assert waits["progress bar"] >= STEPS
    assert waits["logging"] >= STEPS // 2
    assert waits["grad scaler"] == STEPS
    assert waits[line_of(__file__, "logs a number"), "logging"] >= STEPS
    assert waits["lightning"] == 0
    assert {row["file"] for row in gpu["waits"] + gpu["transfers"]} == {None, __file__}


@pytest.mark.hardware
def test_a_cuda_graph_can_be_captured_and_replayed(tmp_path):
    class Graphed(planted.Tiny):
        def on_train_start(self):
            self.source, self.graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.copy = self.source.clone()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.source.fill_(batch_idx)
            self.graph.replay()

    fit(tmp_path, model := Graphed())
    assert model.copy.sum().item() == 1000 * (STEPS - 1)


def test_pinned_memory_is_counted_at_its_rounded_size(tmp_path):
    class Pinning(planted.Tiny):
        def on_train_start(self):
            self.kept.append(torch.empty(65 * MIB, dtype=torch.uint8, pin_memory=True))

    fit(tmp_path / "before", planted.Tiny())
    fit(tmp_path / "after", Pinning())
    before, after = (
        merge(tmp_path / name)["ranks"][0]["host_memory"]["pinned_bytes"] for name in ("before", "after")
    )
    assert after - before == 128 * MIB


@pytest.mark.parametrize("name", ["resnet50", "gpt2", "small-transformer"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.hardware
def test_sampling_traffic_leaves_weights_and_peaks_as_they_were(tmp_path, name, precision):
    smaller = {"resnet50": {"batch_size": 32}, "gpt2": {"batch_size": 4, "length": 128}}.get(name, {})

    def train(folder, **profiling):
        torch.manual_seed(0)
        model = workloads.BY_NAME[name](**smaller)
        options = {
            "accelerator": "cuda",
            "devices": 1,
            "max_epochs": 1,
            "logger": False,
            "precision": precision,
        }
        trainer = L.Trainer(default_root_dir=folder, deterministic=True, **options, **profiling, **QUIET)
        trainer.fit(model, workloads.repeat(model.make_batch(), STEPS))
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    def phase_peaks(folder):
        gpu = device(merge(folder))
        return {phase: figures["peak_bytes"] for phase, figures in gpu["phases"].items()}

    # Otherwise a block's size depends on where the driver put its segment, and no two runs agree.
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    weights = []
    try:
        for folder, profiling in [
            ("none", {}),
            ("off", {"callbacks": [MemProfCallback()]}),
            ("on", {"profiler": "memlab"}),
        ]:
            weights.append(train(tmp_path / folder, **profiling))
            planted.empty_gpu()
    finally:
        torch.use_deterministic_algorithms(False)
        torch.cuda.memory._set_allocator_settings("expandable_segments:False")
    assert torch.equal(weights[0], weights[1])
    assert torch.equal(weights[0], weights[2])
    assert device(merge(tmp_path / "on"))["traffic"]
    off, on = phase_peaks(tmp_path / "off"), phase_peaks(tmp_path / "on")
    print(name, precision, {phase: (off[phase], on[phase] - off[phase]) for phase in off})
    assert on == off


@pytest.mark.parametrize(
    ("example", "command"), [("traffic", ["traffic"]), ("nvidia_smi", ["merge", "--rank", 0])]
)
@pytest.mark.hardware
@pytest.mark.alone
def test_the_examples_have_something_to_show(tmp_path, example, command):
    print(run(ROOT / "examples" / f"{example}.py", tmp_path).stderr[-3000:])
    print(cli(*command, tmp_path).stdout)
    gpu = device(merge(tmp_path))
    if example == "traffic":
        assert len({row["line"] for row in gpu["waits"] if row["file"]}) == 2
        assert max(span["memory_utilization"] for span in gpu["activity"]) > 30
        assert max(span["pcie_in_bytes_per_s"] for span in gpu["activity"]) > 100 * MIB
    else:
        assert gpu["ledger"]["device_used"] > 50 * gpu["peak"]["by_category"]["parameters"]
