"""Hugging Face's Trainer, with the callback and inside a script's recording."""

import fnmatch

import planted
import pytest
import torch
from product import MIB, device, merge, python
from verdicts import assert_at, assert_healthy, on_each_device, only_warning

import lightning_memprof

WEIGHTS = (256 * 256 + 256 * 1024) * 4


class Net(torch.nn.Module):
    def __init__(self, work=lambda model: None):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(256, 256, bias=False)
        self.head = torch.nn.Linear(256, 1024, bias=False)
        self.work, self.kept, self.calls = work, [], 0

    def forward(self, samples, labels):
        self.calls += 1
        self.work(self)
        logits = self.head(self.layer(samples).tanh())
        return {"loss": logits.tanh().mean(), "logits": logits}


def data(count):
    return [{"samples": torch.ones(64, 256), "labels": 0}] * count


def trainer(folder, model=None, *, profiled=True, callback=(), more=(), **arguments):
    # Importing these takes seconds, which a run that selects no test of this file is spared.
    from transformers import Trainer, TrainingArguments

    from lightning_memprof.transformers import MemProfCallback

    defaults = {
        "per_device_train_batch_size": 8,
        "per_device_eval_batch_size": 4,
        "max_steps": 6,
        "use_cpu": True,
    }
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    args = TrainingArguments(str(folder), **defaults | quiet | arguments)
    # The Trainer would otherwise use every GPU that it sees.
    args._n_gpu = min(args.n_gpu, 1)
    callbacks = [MemProfCallback(**dict(callback))] if profiled else []
    return Trainer(
        model or Net(),
        args,
        train_dataset=data(192),
        eval_dataset=data(16),
        callbacks=callbacks,
        **dict(more),
    )


def peak_of(folder):
    return device(merge(folder))["peak"]


@on_each_device
def test_each_batch_is_a_step_and_its_tensors_have_their_owners(tmp_path, accelerator):
    if accelerator == "cuda":
        planted.empty_gpu()
    model = Net(lambda model: planted.spike(24 * (model.calls == 4), accelerator))
    schedule = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
    job = trainer(tmp_path, model, gradient_accumulation_steps=2, use_cpu=accelerator == "cpu", **schedule)
    job.train()
    job.evaluate()
    job.predict(data(8))
    report = merge(tmp_path)
    stages = [(stage["stage"], stage["status"], stage["steps"]) for stage in report["ranks"][0]["stages"]]
    assert stages == [("fit", "finished", 12), ("validate", "finished", 4), ("predict", "finished", 2)]
    assert {"data", "backward", "optimizer", "validation", "checkpoint", "predict"} < device(report)[
        "phases"
    ].keys()
    peak = device(report)["peak"]
    assert (peak["phase"], peak["step"]) == ("forward", 3)
    sizes = [
        peak["by_category"][name] // 4096 for name in ("parameters", "gradients", "optimizer_state", "inputs")
    ]
    # The Trainer fetches all the batches of an accumulation at once.
    assert sizes == [size // 4096 for size in (WEIGHTS, WEIGHTS, 2 * WEIGHTS, 2 * 8 * 64 * 256 * 4)]
    assert_healthy(report)
    assert not {"training_step", "log"} & vars(job).keys()
    if accelerator == "cuda":
        assert peak["bytes"] == torch.cuda.max_memory_allocated()


def test_the_weights_are_an_unprofiled_runs_and_the_log_gets_the_series(tmp_path):
    model = Net(lambda model: planted.spike(40 * (model.calls == 2)))
    job = trainer(tmp_path, model, callback={"traffic": True}, logging_steps=2)
    job.train()
    (plain := trainer(tmp_path, profiled=False)).train()
    assert all(map(torch.equal, model.parameters(), plain.model.parameters()))
    assert [row["memprof/peak_mib"] > 40 for row in job.state.log_history if "loss" in row] == [
        True,
        False,
        False,
    ]
    report = merge(tmp_path)
    assert any(row["file"] == __file__ for row in device(report)["traffic"])
    assert report["run"]["other_runs"] == []
    # It is the pattern of what `push_to_hub` leaves out.
    assert all(fnmatch.fnmatch(file.relative_to(tmp_path), "_*") for file in tmp_path.glob("**/*.parquet"))


def test_a_leak_has_its_line_and_its_holder(tmp_path):
    model = Net(lambda model: model.kept.append(torch.ones(MIB)))  # leak
    trainer(tmp_path, model, max_steps=12).train()
    leak = only_warning(merge(tmp_path), "leak")
    assert_at(leak, __file__, "leak")
    assert (leak["holder"], leak["bytes"]) == ("model.kept[*]", 48 * MIB)


def test_running_out_of_memory_has_its_line(tmp_path):
    model = Net(lambda model: torch.empty((model.calls == 4) << 50))  # oom
    with pytest.raises(RuntimeError, match="can't allocate"):
        trainer(tmp_path, model).train()
    assert_at(only_warning(merge(tmp_path), "oom"), __file__, "oom")


def test_gathered_logits_get_advice_that_works_and_do_not_follow_the_batch(tmp_path):
    def evaluate(name, size=16, **more):
        more["compute_metrics"] = lambda _: {}
        trainer(tmp_path / name, more=more, per_device_eval_batch_size=size).evaluate(data(192))
        return lightning_memprof.load(tmp_path / name)

    report = evaluate("before")
    leak = only_warning(report.to_dict(), "leak")
    assert ("preprocess_logits_for_metrics" in leak["fix"], "trainer.evaluate()" in leak["message"]) == (
        True,
        True,
    )
    assert_healthy(
        evaluate("after", preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1)).to_dict()
    )
    evaluate("smaller", 8)
    assert report.plan("eval-batch=8").options[0].peak_bytes == pytest.approx(
        peak_of(tmp_path / "smaller")["bytes"], rel=0.05
    )


def test_the_plans_code_is_the_trainers_arguments_and_holds(tmp_path):
    trainer(tmp_path / "before", per_device_train_batch_size=32).train()
    (option,) = lightning_memprof.load(tmp_path / "before").plan("batch=8", "accumulate=4").options
    arguments = {}
    exec(option.code, {"TrainingArguments": lambda _, **more: arguments.update(more)})
    assert arguments == {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4}
    trainer(tmp_path / "after", **arguments).train()
    assert option.peak_bytes == pytest.approx(peak_of(tmp_path / "after")["bytes"], rel=0.03)


def test_a_script_needs_no_callback(tmp_path):
    with lightning_memprof.record(tmp_path / "logs"):
        trainer(tmp_path, profiled=False).train()
    stages = merge(tmp_path / "logs")["ranks"][0]["stages"]
    assert [(stage["stage"], stage["steps"]) for stage in stages] == [
        ("script", 0),
        ("fit", 6),
        ("script", 0),
    ]


@pytest.mark.thorough
def test_run_finds_a_trainer_that_is_imported_later(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\nfrom transformers import Trainer, TrainingArguments\n"
        "class Net(torch.nn.Linear):\n    def forward(self, x): return {'loss': super().forward(x).sum()}\n"
        f"args = TrainingArguments({str(tmp_path)!r}, max_steps=3, report_to=[], use_cpu=True)\n"
        "Trainer(Net(4, 4), args, train_dataset=[{'x': torch.ones(4)}] * 32).train()\n"
    )
    python("-m", "lightning_memprof", "run", "--dir", tmp_path, tmp_path / "train.py")
    assert ("fit", 3) in [(stage["stage"], stage["steps"]) for stage in merge(tmp_path)["ranks"][0]["stages"]]
