"""The ways of turning the profiler on, and what they leave as it was."""

import importlib.util
import pickle
import signal
import subprocess
import sys

import lightning as L
import planted
import pytest
import pytorch_lightning
import torch
import workloads
from lightning.pytorch.profilers import SimpleProfiler
from lightning.pytorch.tuner import Tuner
from product import QUIET, SUPPORT, cli, device, merge, run, table

from lightning_memprof import MemLabProfiler, MemProfCallback

OPTIONS = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "logger": False, **QUIET}


def segments(folder):
    return sorted(file.name for file in folder.glob("**/segments-*"))


@pytest.mark.parametrize("namespace", [L.pytorch, pytorch_lightning])
@pytest.mark.parametrize(
    "profiling",
    [
        lambda: {"callbacks": [MemProfCallback()]},
        lambda: {"callbacks": MemProfCallback()},
        lambda: {"callbacks": [MemProfCallback(), MemProfCallback()]},
        lambda: {"profiler": "memlab"},
        lambda: {"profiler": MemLabProfiler()},
        lambda: {"profiler": "MemLab", "callbacks": [MemProfCallback()]},
    ],
)
def test_each_way_records_once_and_prints_a_summary(tmp_path, capsys, namespace, profiling):
    class Model(namespace.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(8))

        def training_step(self, batch, batch_idx):
            planted.spike(8)
            return (batch * self.weight).sum()

        configure_optimizers = planted.Tiny.configure_optimizers

    namespace.Trainer(default_root_dir=tmp_path, **profiling(), **OPTIONS).fit(Model(), planted.loader())
    assert segments(tmp_path) == ["segments-000-00000.parquet"]
    assert merge(tmp_path)["ranks"][0]["steps"] == 4
    (folder,) = tmp_path.glob("memprof/*")
    out, err = capsys.readouterr()
    assert out == ""
    assert err.count("lightning-memprof: Rank 0 peaks at 8.0 MiB on cpu") == 1
    assert f"merge {folder}" in err
    assert ("allocated" in err and "def spike" in err) == ("profiler" in profiling())


@pytest.mark.parametrize(
    "argument",
    [
        "--trainer.profiler=memlab",
        "--trainer.profiler=lightning_memprof.MemLabProfiler",
        "--trainer.callbacks+={class_path: lightning_memprof.MemProfCallback, init_args: {dirpath: here}}",
    ],
)
def test_lightning_cli(tmp_path, argument):
    run("cli_job.py", "fit", "--trainer.max_epochs=1", "--trainer.accelerator=cpu", argument, cwd=tmp_path)
    folder = tmp_path / ("here" if "here" in argument else "lightning_logs/version_0")
    assert merge(folder)["ranks"][0]["steps"] == 4


def test_the_profiler_class_works_without_the_entry_points(tmp_path):
    trainer = L.Trainer(default_root_dir=tmp_path, **OPTIONS)
    trainer.profiler = MemLabProfiler()
    trainer.fit(planted.Tiny(), planted.loader())
    assert merge(tmp_path)["ranks"][0]["steps"] == 4


def test_another_profiler_keeps_working_and_keeps_its_own_folder(tmp_path):
    class Model(planted.Tiny):
        def training_step(self, batch, batch_idx):
            assert isinstance(self.trainer.profiler, SimpleProfiler)
            with self.trainer.profiler.profile("mine"):
                return super().training_step(batch, batch_idx)

    profiler = SimpleProfiler(tmp_path / "times", "report")
    trainer = planted.trainer(tmp_path / "logs", profiler=profiler)
    trainer.fit(Model(), planted.loader())
    assert trainer.profiler is profiler
    for action in ("mine", "run_training_batch", "[_TrainingEpochLoop].train_dataloader_next"):
        assert len(profiler.recorded_durations[action]) == 4
    assert "mine" in (tmp_path / "times" / "fit-report.txt").read_text()
    assert "data" in device(merge(tmp_path / "logs"))["phases"]


def test_torchs_profiler_sees_what_it_saw_and_nothing_counts_twice(tmp_path):
    class Model(planted.Tiny):
        def training_step(self, batch, batch_idx):
            planted.spike(8)
            return super().training_step(batch, batch_idx)

    with torch.profiler.profile(
        profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]
    ) as profile:
        planted.trainer(tmp_path).fit(Model(), planted.loader())
    assert sum(event.cpu_memory_usage == 8 << 20 for event in profile.events()) == 4
    assert device(merge(tmp_path))["peak"]["bytes"] >> 20 == 8


def test_an_unknown_profiler_name_still_gets_lightnings_error():
    with pytest.raises(Exception, match="can only be one of"):
        L.Trainer(profiler="memlad", **OPTIONS)


def test_one_trainer_is_one_run_with_a_segment_for_each_stage(tmp_path):
    trainer, model = planted.trainer(tmp_path), planted.Tiny()
    for stage in (trainer.fit, trainer.validate, trainer.test, trainer.predict):
        stage(model, planted.loader(3))
    report = merge(tmp_path)
    assert [stage["stage"] for stage in report["ranks"][0]["stages"]] == [
        "fit",
        "validate",
        "test",
        "predict",
    ]
    assert report["ranks"][0]["steps"] == 3
    for segment, phase in enumerate(["forward", "validation", "test", "predict"]):
        rows = [
            row for row in table(tmp_path, "phases") if row["segment"] == segment and row["phase"] == phase
        ]
        assert [row["step"] for row in rows] == [0, 1, 2]


def test_a_callback_shared_by_two_trainers_makes_two_runs(tmp_path):
    callback = MemProfCallback(tmp_path)
    L.Trainer(callbacks=[callback], **OPTIONS).fit(planted.Tiny(), planted.loader())
    L.Trainer(callbacks=[callback], **OPTIONS).test(planted.Tiny(), planted.loader())
    report = merge(tmp_path)
    assert report["ranks"][0]["stages"][0]["stage"] == "fit"
    (newer,) = report["run"]["other_runs"]
    assert merge(tmp_path, "--run", newer)["ranks"][0]["stages"][0]["stage"] == "test"
    assert [line.split()[0] for line in cli("list", tmp_path).stdout.splitlines()[1:]] == [
        newer,
        report["run"]["id"],
    ]


def test_the_callback_pickles_without_the_model_even_while_recording(tmp_path):
    class Model(planted.Tiny):
        def on_train_end(self):
            self.pickled = pickle.dumps(self.trainer.callbacks[0])

    model = Model()
    planted.trainer(tmp_path).fit(model, planted.loader())
    assert len(model.pickled) < 300
    assert isinstance(pickle.loads(model.pickled), MemProfCallback)


class Tunable(planted.Tiny):
    batch_size = 2

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(64, 8), batch_size=self.batch_size)

    val_dataloader = train_dataloader

    def training_step(self, batch, batch_idx):
        planted.spike(0 if self.trainer.callbacks else 32)
        return super().training_step(batch, batch_idx)


def test_the_tuners_trials_are_neither_steps_nor_the_verdict(tmp_path):
    trainer, model = planted.trainer(tmp_path), Tunable()
    Tuner(trainer).scale_batch_size(model, max_trials=2)
    trainer.fit(model)
    report = merge(tmp_path)
    stages = [(stage["stage"], stage["steps"]) for stage in report["ranks"][0]["stages"]]
    assert stages == [("tune", 0), ("fit", trainer.num_training_batches)]
    assert max(row["peak_bytes"] for row in table(tmp_path, "phases")) >> 20 == 32
    assert device(report)["peak"]["bytes"] >> 20 == 0


def test_a_tuner_that_fails_ends_the_recording(tmp_path):
    class Failing(Tunable):
        def val_dataloader(self):
            raise ValueError("no data")

    # Lightning's own clean-up may then fail too.
    with pytest.raises((ValueError, KeyError)):
        Tuner(planted.trainer(tmp_path)).scale_batch_size(Failing(), max_trials=2)
    assert merge(tmp_path)["ranks"][0]["status"] == "failed"


@pytest.mark.parametrize("arguments", [{"dirpath": 3}, {"traffic": "no"}, {"tap": None}])
def test_a_bad_option_raises_at_construction(arguments):
    for make in (MemProfCallback, MemLabProfiler):
        with pytest.raises(TypeError, match=next(iter(arguments))):
            make(**arguments)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "from lightning_memprof import *; MemProfCallback(); MemLabProfiler()",
            "torch lightning pytorch_lightning",
        ),
        (
            "import lightning as L; L.Trainer()",
            "lightning_memprof._native lightning_memprof._drivers.lightning.callback",
        ),
    ],
)
def test_nothing_is_imported_before_it_is_needed(code, absent):
    assert all(map(importlib.util.find_spec, absent.split()))
    check = f"{code}; import sys; assert not sys.modules.keys() & {absent!r}.split()"
    subprocess.run([sys.executable, "-c", check], cwd=SUPPORT, check=True)


def test_a_trainer_has_its_runs_id_before_it_spawns_workers():
    """Each stage's workers would otherwise make up an id of their own."""
    check = (
        "import lightning as L, lightning_memprof as m; L.Trainer(callbacks=m.MemProfCallback())._memprof_run"
    )
    subprocess.run([sys.executable, "-c", check], cwd=SUPPORT, check=True)


@pytest.mark.expects_fault
def test_an_unwritable_folder_warns_once_and_training_goes_on(tmp_path, caplog):
    (tmp_path / "file").touch()
    trainer = L.Trainer(callbacks=[MemProfCallback(tmp_path / "file")], **OPTIONS)
    trainer.fit(planted.Tiny(), planted.loader())
    assert trainer.global_step == 4
    (warning,) = [record.getMessage() for record in caplog.records if record.name == "lightning_memprof"]
    assert str(tmp_path / "file") in warning


def test_without_the_tap_the_reason_is_shown_and_nothing_is_made_up(tmp_path):
    L.Trainer(callbacks=[MemProfCallback(tmp_path, tap=False)], **OPTIONS).fit(
        planted.Tiny(), planted.loader()
    )
    cpu = device(merge(tmp_path))
    assert (cpu["source"], cpu["peak"], cpu["lines"], cpu["phases"]) == ("counters", None, None, {})
    assert "tap=False" in cpu["reason"]
    assert "tap=False" in cli("merge", tmp_path).stdout


def test_the_weights_are_bit_for_bit_those_of_an_unprofiled_run(tmp_path):
    def weights(**profiling):
        torch.manual_seed(0)
        model = workloads.SmallTransformer(layers=1)
        L.Trainer(default_root_dir=tmp_path, **profiling, **OPTIONS).fit(
            model, workloads.repeat(model.make_batch(), 6)
        )
        return torch.nn.utils.parameters_to_vector(model.parameters())

    assert torch.equal(weights(), weights(callbacks=[MemProfCallback()]))


@pytest.mark.parametrize("manual", [False, True])
def test_a_compiled_module_makes_the_graphs_that_it_would_alone(tmp_path, manual):
    class Model(planted.Tiny):
        # torch 2.4 gives up on a frame with that `with` in it, and compiles only what it calls.
        def loss(self, batch):
            return self.layer(batch).sin().sum()

        def training_step(self, batch, batch_idx):
            with self.trainer.profiler.profile("mine"):
                loss = self.loss(batch)
            if manual:
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

    def graphs(callbacks):
        torch.compiler.reset()
        made, model = [], Model()
        model.automatic_optimization = not manual
        compiled = torch.compile(model, backend=lambda graph, _: made.append(graph.code) or graph.forward)
        L.Trainer(callbacks=callbacks, **OPTIONS).fit(compiled, planted.loader())
        return [code for code in made if "sin" in code]

    assert graphs([]) == graphs([MemProfCallback(tmp_path)]) != []
    assert merge(tmp_path)["ranks"][0]["steps"] == 4


def test_an_error_of_the_jobs_signal_handler_is_not_taken_for_ours(tmp_path):
    def time_out(number, frame):
        raise TimeoutError

    class Model(planted.Tiny):
        @property
        def automatic_optimization(self):
            if self.kept and sys._getframe(1).f_globals["__name__"].startswith("lightning_memprof"):
                self.kept.clear()
                signal.raise_signal(signal.SIGUSR2)
            return True

        def on_train_start(self):
            self.kept.append("armed")

    before = signal.signal(signal.SIGUSR2, time_out)
    try:
        with pytest.raises(TimeoutError):
            planted.trainer(tmp_path).fit(Model(), planted.loader())
    finally:
        signal.signal(signal.SIGUSR2, before)
