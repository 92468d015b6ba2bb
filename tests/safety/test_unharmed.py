"""The job runs as it would alone, beside other tools and in awkward processes."""

import bdb
import pickletools
import sys
import zipfile

import coverage
import lightning as L
import planted
import pytest
import torch
from deaths import JOBS
from forked import Job, merge_here, nodes
from product import MIB, QUIET, SCENARIOS, device, line_of, row_at
from torch.utils.checkpoint import checkpoint

from lightning_memprof import MemProfCallback

CROWDED = SCENARIOS / "crowded.py"


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1))

    def forward(self, batch):
        return self.net(batch)

    def training_step(self, batch, batch_idx):
        planted.spike(8)  # stops
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def train(folder=None, make=Model, loader=None, ckpt_path=None, **options):
    """With a folder it is profiled, traffic and all. Returns the trainer and all that training decided."""
    torch.manual_seed(0)
    model, data = make(), torch.randn(24, 8)
    callbacks = [MemProfCallback(folder, traffic=True)] if folder else []
    options = QUIET | {"accelerator": "cpu", "devices": 1, "max_epochs": 2, "logger": False} | options
    trainer = L.Trainer(callbacks=callbacks, **options)
    loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True, **loader or {})
    trainer.fit(model, loader, ckpt_path=ckpt_path)
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    return trainer, (weights.tolist(), torch.get_rng_state().tolist())


def assert_recorded(folder, steps=12):
    report = merge_here(folder)
    assert (report["ranks"][0]["status"], report["ranks"][0]["steps"]) == ("finished", steps)
    assert row_at(device(report)["lines"], planted.__file__, "spike")["allocated_bytes"] == steps * 8 * MIB


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(tmp_path, reentrant):
    class Recomputing(Model):
        def forward(self, batch):
            return checkpoint(self.net[1:], self.net[0](batch), use_reentrant=reentrant)

    assert train(tmp_path, Recomputing)[1] == train(None, Recomputing)[1]
    assert_recorded(tmp_path)


def test_a_compiled_step_stays_one_graph_and_is_compiled_once(tmp_path):
    class Whole(Model):
        def training_step(self, batch, batch_idx):
            return self(batch).square().mean()

    def compiled(folder):
        torch.compiler.reset()
        graphs = []

        def backend(graph, _):
            graphs.append(graph.code)
            return graph.forward

        return graphs, train(folder, lambda: compile_step(Whole(), backend))[1]

    def compile_step(model, backend):
        model.training_step = torch.compile(model.training_step, backend=backend, fullgraph=True)
        return model

    graphs, outcome = compiled(tmp_path)
    assert (graphs, outcome) == compiled(None)
    assert len(graphs) == 1
    assert merge_here(tmp_path)["ranks"][0]["steps"] == 12


@pytest.mark.parametrize(("context", "persistent"), [("fork", False), ("fork", True), ("spawn", True)])
def test_loader_workers(tmp_path, context, persistent):
    loader = {"num_workers": 1, "persistent_workers": persistent}
    profiled = train(tmp_path, loader=loader | {"multiprocessing_context": context})[1]
    assert profiled == train(loader=loader | {"multiprocessing_context": "fork"})[1]
    assert_recorded(tmp_path)
    assert len(list(tmp_path.glob("memprof/*/*/segments-*"))) == 1


def test_a_checkpoint_has_no_trace_of_the_profiler_and_resumes_with_or_without_it(tmp_path):
    for name, folder in (("profiled", tmp_path / "first"), ("plain", None)):
        train(folder, max_epochs=1)[0].save_checkpoint(tmp_path / f"{name}.ckpt")
    with zipfile.ZipFile(tmp_path / "profiled.ckpt") as archive:
        (pickled,) = [archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")]
    assert not any("memprof" in str(argument).lower() for _, argument, _ in pickletools.genops(pickled))
    expected = train(ckpt_path=tmp_path / "plain.ckpt")[1]
    assert train(ckpt_path=tmp_path / "profiled.ckpt")[1] == expected
    assert train(tmp_path / "resumed", ckpt_path=tmp_path / "plain.ckpt")[1] == expected
    assert_recorded(tmp_path / "resumed", steps=6)


def test_an_error_of_the_users_profiler_ends_the_watching_of_operators(tmp_path):
    class Failing(L.pytorch.profilers.SimpleProfiler):
        def stop(self, action_name):
            super().stop(action_name)
            if action_name == "run_training_batch" and trainer.global_step == 3:
                raise ValueError("theirs")

    class Looking(L.Callback):
        def on_exception(self, *_):
            modes.append(torch.utils._python_dispatch._get_current_dispatch_mode())

    modes, callbacks = [], [Looking(), MemProfCallback(tmp_path, traffic=True)]
    options = {"accelerator": "cpu", "max_epochs": 1, "logger": False, **QUIET}
    trainer = L.Trainer(profiler=Failing(), callbacks=callbacks, **options)
    with pytest.raises(ValueError, match="theirs"):
        trainer.fit(planted.Tiny(), planted.loader(8))
    assert modes == [None]


def test_a_debugger_stops_at_its_breakpoint_in_every_step(tmp_path):
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            if self.break_here(frame):
                stops.append(frame.f_locals["batch_idx"])
                torch.ones(3).sum()
            self.set_continue()

    stops, debugger = [], Debugger()
    debugger.set_break(__file__, line_of(__file__, "stops"))
    before = sys.gettrace()
    try:
        outcome = debugger.runcall(train, tmp_path)[1]
    finally:
        debugger.clear_all_breaks()
        sys.settrace(before)
    assert stops == [*range(6)] * 2
    assert outcome == train()[1]
    assert_recorded(tmp_path)


def test_coverage_sees_the_lines_that_it_would_alone(tmp_path):
    def covered(folder):
        tracer = coverage.Coverage(data_file=None, include=[planted.__file__], config_file=False)
        with tracer.collect():
            train(folder)
        return tracer.get_data().lines(planted.__file__)

    assert covered(tmp_path) == covered(None) == [line_of(planted.__file__, "spike")]
    assert_recorded(tmp_path)


def crowded(folder, name):
    job = Job(folder, f"crowded.{name}").finish()
    assert job.said("warning") == []
    return job, merge_here(folder)


def test_threads_allocate_while_others_fork(tmp_path):
    job, report = crowded(tmp_path, "threads_and_forks")
    assert job.said("child") == [7] * 20
    row = row_at(device(report)["lines"], CROWDED, "threads")
    assert (row["allocated_bytes"], row["net_bytes"]) == (8 * 1000 * 1000, 0)
    # No child's 500 MiB is in it, and nothing that a child freed is missing from it.
    assert (report["warnings"], device(report)["peak"]["bytes"] // MIB) == ([], 16)


def test_a_forked_child_that_exits_leaves_the_parents_recording_alone(tmp_path):
    job, report = crowded(tmp_path, "child_that_exits_normally")
    assert job.said("child") == [7]
    assert [(stage["status"], stage["steps"]) for stage in report["ranks"][0]["stages"]] == [("finished", 4)]


def test_recursion_five_thousand_deep(tmp_path):
    cpu = device(crowded(tmp_path, "recursion")[1])
    assert row_at(cpu["peak"]["by_line"], CROWDED, "bottom")["bytes"] == 64 * MIB
    assert row_at(cpu["lines"], CROWDED, "descends")["inclusive"]["allocated_bytes"] == 64 * MIB


def test_twenty_fits_make_twenty_runs_and_leave_no_thread_or_file_open(tmp_path):
    job, _ = crowded(tmp_path, "twenty_fits")
    after_one, after_twenty = job.said("held")
    assert after_one == after_twenty
    assert after_twenty[0] == 0
    reports = [merge_here(run) for run in tmp_path.glob("logs/memprof/*")]
    kept = [row_at(device(report)["peak"]["by_line"], JOBS, "leak")["bytes"] for report in reports]
    assert sorted(kept) == [steps * 4 * MIB for steps in range(1, 21)]


def test_the_interpreter_shuts_down_around_an_open_recording(tmp_path):
    job, report = crowded(tmp_path, "shutdown_while_recording")
    assert "Exception ignored" not in job.stderr
    assert (report["ranks"][0]["steps"], report["warnings"]) == (9, [])
    assert row_at(device(report)["peak"]["by_line"], JOBS, "leak")["bytes"] == 40 * MIB


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP needs a GPU in this torch")
@pytest.mark.parametrize("version", [1, 2])
def test_fsdp(tmp_path, version):
    pairs = [
        nodes([tmp_path / f"{on}/0", tmp_path / f"{on}/1"], "crowded.sharded", version, on)
        for on in (True, False)
    ]
    profiled, plain = ([job.finish().said("weights") for job in pair] for pair in pairs)
    assert profiled == plain
    assert [job.said("warning") for job in pairs[0]] == [[], []]
    assert profiled[0] != profiled[1]
    assert [rank["steps"] for rank in merge_here(tmp_path / "True")["ranks"]] == [6, 6]
