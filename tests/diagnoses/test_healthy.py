"""Ordinary training raises no warning: a false alarm is as bad as a miss."""

import random

import lightning as L
import planted
import pytest
import torch
import torchmetrics
import workloads
from product import merge
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from verdicts import assert_healthy, on_each_device

pytestmark = [on_each_device, pytest.mark.hardware]


@pytest.fixture
def check(tmp_path, accelerator):
    def check(model, *loaders, **options):
        if accelerator == "cuda":
            planted.empty_gpu()
        planted.trainer(tmp_path, accelerator=accelerator, **options).fit(model, *loaders)
        assert_healthy(merge(tmp_path), "leak", "retained-graph", "reference-cycle", "leftover")

    return check


def batches(model, steps):
    return DataLoader(range(steps), batch_size=None, collate_fn=lambda _: model.make_batch())


def test_resnet(check):
    model = workloads.ResNet("resnet18", batch_size=4, pixels=32)
    check(model, batches(model, 10))


def test_gpt2_with_accumulation(check):
    model = workloads.GPT2(2, 32, n_layer=2, n_embd=128, n_head=4)
    check(model, batches(model, 14), accumulate_grad_batches=4, gradient_clip_val=1.0)


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(
            nn.Linear(16, 2048), nn.BatchNorm1d(2048), nn.ReLU(), nn.Linear(2048, 512)
        )
        self.critic = nn.Sequential(nn.Linear(512, 2048), nn.LeakyReLU(), nn.Linear(2048, 1))

    def improve(self, optimizer, loss, name):
        self.toggle_optimizer(optimizer)
        value = loss()
        self.log(name, value, on_epoch=True)
        self.manual_backward(value)
        optimizer.step()
        optimizer.zero_grad()
        self.untoggle_optimizer(optimizer)

    def generate(self, real):
        self.generated = self.generator(torch.randn(len(real), 16, device=self.device))
        return self.generated

    def training_step(self, real, batch_idx):
        for_generator, for_critic = self.optimizers()
        self.improve(for_generator, lambda: -self.critic(self.generate(real)).mean(), "generator")
        self.improve(
            for_critic, lambda: (self.critic(self.generated.detach()) - self.critic(real)).mean(), "critic"
        )

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.generator, self.critic)]


def test_a_gan_with_manual_optimization(check):
    check(Gan(), DataLoader(torch.randn(640, 512), batch_size=64), max_epochs=2)


class Classifier(workloads.Workload):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 8192), nn.ReLU(), nn.Linear(8192, 10))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)
        self.scores = torchmetrics.MetricCollection([torchmetrics.F1Score("multiclass", num_classes=10)])

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.accuracy(logits, batch[1])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.log_dict({"accuracy": self.accuracy, "loss": loss}, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.scores.update(logits, batch[1])
        self.log_dict({"score": self.scores["MulticlassF1Score"], "error": logits.mean()})


def test_epochs_with_torchmetrics_validation_and_checkpoints(check, tmp_path):
    data = TensorDataset(torch.randn(1100, 64), torch.randint(10, (1100,)))
    callbacks = [
        L.pytorch.callbacks.ModelCheckpoint(monitor="error", save_top_k=3, save_last=True),
        L.pytorch.callbacks.EarlyStopping("error", patience=9),
    ]
    check(
        Classifier(),
        DataLoader(data, 256, shuffle=True),
        DataLoader(data, 512),
        max_epochs=6,
        num_sanity_val_steps=2,
        enable_checkpointing=True,
        callbacks=callbacks,
        logger=L.pytorch.loggers.CSVLogger(tmp_path),
        log_every_n_steps=2,
    )


@pytest.mark.parametrize("order", [lambda lengths: lengths, sorted], ids=["shuffled", "shortest first"])
def test_batches_of_varying_length(check, order):
    lengths = order(random.Random(0).sample(range(4, 64), 24))
    loader = DataLoader(
        lengths, batch_size=None, collate_fn=lambda n: {"tokens": torch.randint(1000, (8, n))}
    )
    check(workloads.SmallTransformer(layers=1), loader)
