"""Each phase gets a spike of its own size, in whole MiB, so a row's peak says what ran in it."""

import lightning as L
import planted
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from planted import spike
from product import MIB, cli, device, merge, row_at, table

DATA, TRANSFER, FORWARD, BACKWARD, OPTIMIZER, VALIDATION, CHECKPOINT, BETWEEN = range(1, 9)
STEP = {"data": DATA, "transfer": TRANSFER, "forward": FORWARD, "backward": BACKWARD, "between": BETWEEN}
FULL_STEP = STEP | {"optimizer": OPTIMIZER}


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        spike(DATA)
        return torch.ones(8)


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Data()[index] for index in range(4))


class SpikeInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        spike(BACKWARD)
        return gradient


class Optimizer(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.0})

    def step(self, closure=None):
        loss = None if closure is None else closure()
        spike(OPTIMIZER)
        return loss


class Spiking(planted.Tiny):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        spike(TRANSFER)
        return batch

    def training_step(self, batch, batch_idx):
        spike(FORWARD)
        return SpikeInBackward.apply(self.layer(batch).sum())

    def on_train_batch_end(self, *args):
        spike(BETWEEN)

    def validation_step(self, batch, batch_idx):
        spike(VALIDATION)

    def on_save_checkpoint(self, checkpoint):
        spike(CHECKPOINT)

    def configure_optimizers(self):
        return Optimizer(self.parameters())


def fit(folder, model, data=Data, validate=False, **options):
    loader = torch.utils.data.DataLoader(data())
    planted.trainer(folder, **options).fit(model, loader, loader if validate else None)


def peaks(folder):
    """The peak of each phase of each step, in MiB, apart from setup."""
    steps = {}
    for row in table(folder, "phases"):
        if row["phase"] != "setup":
            step = steps.setdefault(row["step"], {})
            step[row["phase"]] = max(step.get(row["phase"], 0), row["peak_bytes"] // MIB)
    return list(steps.values())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "bf16-mixed"},
        {"gradient_clip_val": 1.0},
        {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0))]},
    ],
)
def test_automatic_optimization(tmp_path, options):
    fit(tmp_path, Spiking(), **options)
    assert peaks(tmp_path) == [FULL_STEP] * 4


def test_gradient_accumulation_counts_batches_across_epochs(tmp_path):
    fit(tmp_path, Spiking(), accumulate_grad_batches=2, max_epochs=2)
    assert peaks(tmp_path) == [STEP, FULL_STEP] * 4
    assert merge(tmp_path)["ranks"][0]["steps"] == 8


def test_a_loader_without_a_length_makes_no_extra_step(tmp_path):
    fit(tmp_path, Spiking(), data=Endless, max_epochs=2)
    recorded = peaks(tmp_path)
    assert len(recorded) == 8
    # Such a loader is read one batch ahead, so an epoch's last fetch finds nothing.
    assert [step | {"data": DATA} for step in recorded] == [FULL_STEP] * 8


@pytest.mark.parametrize("wrapped", [True, False])
def test_manual_optimization_with_two_optimizers(tmp_path, wrapped):
    class Manual(Spiking):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers(use_pl_optimizer=wrapped):
                self.manual_backward(super().training_step(batch, batch_idx))
                spike(20 if batch_idx == 1 else 0)
                optimizer.step()
                spike(30 if batch_idx == 2 else 0)

        def configure_optimizers(self):
            return Optimizer([self.layer.weight]), Optimizer([self.layer.bias])

    fit(tmp_path, Manual())
    assert peaks(tmp_path) == [FULL_STEP | {"forward": size} for size in (FORWARD, 20, 30, FORWARD)]


@pytest.mark.parametrize("automatic", [True, False])
def test_lbfgs_returns_to_forward_in_every_closure(tmp_path, automatic):
    class Model(Spiking):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = automatic

        def on_train_batch_start(self, batch, batch_idx):
            self.closures = 0

        def loss(self, batch):
            self.closures += 1
            spike(10 * self.closures)
            return SpikeInBackward.apply(self.layer(batch).exp().sum())

        def training_step(self, batch, batch_idx):
            if automatic:
                return self.loss(batch)

            def closure():
                self.optimizers().zero_grad()
                self.manual_backward(loss := self.loss(batch))
                return loss

            self.optimizers().step(closure)
            return None

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=3, max_eval=100)

    fit(tmp_path, model := Model(), max_steps=2)
    assert model.closures == 3
    assert peaks(tmp_path) == [STEP | {"forward": 30, "optimizer": 0}] * 2


def test_validation_and_checkpoints_inside_an_epoch_belong_to_the_step_before(tmp_path):
    checkpoints = ModelCheckpoint(tmp_path, save_on_train_epoch_end=False)
    options = {"val_check_interval": 2, "num_sanity_val_steps": 1, "enable_checkpointing": True}
    fit(tmp_path, Spiking(), validate=True, callbacks=[checkpoints], **options)
    sanity = FULL_STEP | {"validation": VALIDATION}
    validated = sanity | {"checkpoint": CHECKPOINT}
    assert peaks(tmp_path) == [sanity, validated, FULL_STEP, validated]
    rows = [row for row in table(tmp_path, "phases") if row["validation_batch"] is not None]
    assert [(row["step"], row["validation_batch"]) for row in rows] == list(
        zip([0, *[1] * 4, *[3] * 4], range(9), strict=True)
    )
    assert merge(tmp_path)["ranks"][0]["steps"] == 4


def test_a_step_that_returns_none_has_no_backward_work(tmp_path):
    class Skipping(Spiking):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx == 1 else loss

    fit(tmp_path, Skipping())
    assert peaks(tmp_path) == [FULL_STEP, FULL_STEP | {"backward": 0}, FULL_STEP, FULL_STEP]


def test_a_fetch_inside_the_step_returns_to_forward(tmp_path):
    class Fetching(Spiking):
        def training_step(self, dataloader_iter):
            batch, batch_idx, _ = next(dataloader_iter)
            return super().training_step(batch, batch_idx)

    fit(tmp_path, Fetching())
    expected = {phase: size for phase, size in FULL_STEP.items() if phase != "transfer"}
    assert peaks(tmp_path) == [expected] * 4


def test_an_earlier_callback_is_in_the_phase_that_it_runs_in(tmp_path):
    class Earlier(L.Callback):
        def on_train_batch_start(self, *args):
            spike(20)

        def on_train_batch_end(self, *args):
            spike(30)

    fit(tmp_path, Spiking(), callbacks=[Earlier()])
    assert peaks(tmp_path) == [FULL_STEP | {"forward": 20, "between": 30}] * 4


def test_net_change_is_exact(tmp_path):
    class Growing(planted.Tiny):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.kept.append(torch.empty(1000 + self.global_step, dtype=torch.uint8))
            return batch

    fit(tmp_path, Growing())
    assert [row["net_bytes"] for row in table(tmp_path, "phases") if row["phase"] == "transfer"] == [
        1000,
        1001,
        1002,
        1003,
    ]
    assert device(merge(tmp_path))["phases"]["transfer"]["net_bytes"] == 4006


@pytest.mark.parametrize("step", [0, 2, 3, 37])
@pytest.mark.parametrize("profiler", [None, "memlab"])
def test_a_spike_that_lives_for_one_line_is_caught(tmp_path, step, profiler):
    class Model(planted.Tiny):
        def training_step(self, batch, batch_idx):
            if batch_idx == step:
                spike(64)
            return super().training_step(batch, batch_idx)

    planted.trainer(tmp_path, profiler=profiler).fit(Model(), planted.loader(50))
    peak = device(merge(tmp_path))["peak"]
    assert (peak["step"], peak["phase"]) == (step, "forward")
    assert row_at(peak["by_line"][:1], planted.__file__, "spike")["bytes"] == 64 * MIB
    # Beside the spike: 72 parameters, a batch of 16 floats, and from step 1 the last gradients.
    assert peak["bytes"] - 64 * MIB == 4 * (72 + 16 + (72 if step else 0))
    assert cli("merge", tmp_path).stdout.startswith(
        f"Rank 0 peaks at 64.0 MiB on cpu, in the forward phase of step {step}."
    )


@pytest.mark.parametrize(("error", "status"), [(ValueError("no"), "failed"), (SystemExit(3), "unfinished")])
def test_an_exception_passes_unchanged_and_ends_the_recording(tmp_path, error, status):
    class Failing(planted.Tiny):
        def on_after_backward(self):
            if self.global_step == 2:
                spike(16)
                raise error

    with pytest.raises(type(error)) as raised:
        fit(tmp_path, Failing())
    assert raised.value is error
    report = merge(tmp_path)
    (stage,) = report["ranks"][0]["stages"]
    assert (stage["status"], stage["steps"], stage["last_step"], stage["last_phase"]) == (
        status,
        2,
        2,
        "backward",
    )
    assert device(report)["peak"]["bytes"] // MIB == 16
