"""Every snippet that `plan` gives is pasted into its job, which must then run, and peak where it said."""

import os

import lightning as L
import planted
import pytest
import torch
from product import device, merge
from torch import nn
from verdicts import on_each_device

import lightning_memprof

WIDTH, WORDS = 128, 1024


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


class Model(L.LightningModule):
    def __init__(self, manual, words):
        super().__init__()
        self.automatic_optimization = not manual
        self.embed, self.head = nn.Embedding(words, WIDTH), nn.Linear(WIDTH, words)
        self.layers = nn.Sequential(*(Layer() for _ in range(4)))
        self.optimizer_arguments = {}

    @staticmethod
    def loss(head, hidden, targets):
        return nn.functional.cross_entropy(head(hidden).float().flatten(0, 1), targets.flatten())

    def training_step(self, tokens, batch_idx):
        loss = self.loss(self.head, self.layers(self.embed(tokens)), tokens)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), **self.optimizer_arguments)


def fit(folder, code="", batch_size=8, manual=False, words=WORDS, **trainer):
    """In `code`, `...` stands for the arguments that the job has already."""
    model, loader = Model(manual, words), {"batch_size": batch_size}

    class Torch:
        nn = torch.nn

        class optim:
            AdamW = staticmethod(lambda _, **more: model.optimizer_arguments.update(more))

    names = {"self": model, "torch": Torch, "os": os}
    names |= {
        "Trainer": lambda _, **more: trainer.update(more),
        "DataLoader": lambda _, **more: loader.update(more),
    }
    exec(code, names)
    model.loss = names.get("chunked_loss", model.loss)
    if "on_train_batch_start" in names:
        model.on_train_batch_start = names["on_train_batch_start"].__get__(model)
    if trainer["accelerator"] == "cuda":
        planted.empty_gpu()
    tokens = torch.randint(WORDS, (4 * trainer.get("accumulate_grad_batches", 1) * loader["batch_size"], 64))
    planted.trainer(folder, **trainer).fit(model, torch.utils.data.DataLoader(tokens, **loader))
    return device(lightning_memprof.load(folder).to_dict())["peak"]["bytes"]


JOBS = {
    # With that many words, the optimizer's scratch is larger than a cuBLAS workspace in backward.
    "clipping": {"gradient_clip_val": 1.0, "batch_size": 1, "words": 32 * WORDS},
    "mixed and clipping": {"precision": "bf16-mixed", "gradient_clip_val": 1.0, "batch_size": 8},
    "manual": {"manual": True},
    "true half": {"precision": "bf16-true"},
    "accumulating": {"accumulate_grad_batches": 2, "precision": "64-true"},
    "scaled half": {"precision": "16-mixed"},
}
# What each of those jobs must be refused, with a part of the reason.
ILLEGAL = {
    "mixed and clipping": {"optimizer=fused": "cannot clip", "precision=bf16-mixed": "already"},
    "manual": {"accumulate=2": "manual optimization"},
    "true half": {"precision=bf16-mixed": "no figure"},
    "accumulating": {"zero-grad-first": "accumulated"},
}


@on_each_device
@pytest.mark.parametrize("job", JOBS)
def test_the_code_runs_and_saves_what_it_said(tmp_path, accelerator, job):
    options = JOBS[job] | {"accelerator": accelerator}
    peak = fit(tmp_path / "recorded", **options)
    report = lightning_memprof.load(tmp_path / "recorded")
    for change, reason in ILLEGAL.get(job, {}).items():
        with pytest.raises(ValueError, match=reason):
            report.plan(change)
    # The allocator's variable only works in a new process.
    tried = [option for option in report.plan().options if not option.changes[0].startswith("allocator")]
    assert tried
    for number, option in enumerate(tried):
        truth = fit(tmp_path / str(number), option.code, **options)
        assert truth < peak, option.changes
        assert option.peak_bytes == pytest.approx(truth, rel=0.1 if option.estimate else 0.05), option.changes


@pytest.mark.parametrize(
    ("made", "reason"),
    [
        ("zero-grad-first", "before forward already"),
        ("optimizer=fused", "fused already"),
        ("checkpoint=layers.*", "checkpointed already"),
        ("chunk=8", "checkpoint already"),
    ],
)
def test_a_change_that_has_been_made_is_not_advised_again(tmp_path, made, reason):
    fit(tmp_path / "before", accelerator="cpu")
    (option,) = lightning_memprof.load(tmp_path / "before").plan(made).options
    fit(tmp_path / "after", option.code, accelerator="cpu")
    report = lightning_memprof.load(tmp_path / "after")
    with pytest.raises(ValueError, match=reason):
        report.plan(made)
    advised = [change for each in (*report.plan().options, *report.findings) for change in each.changes]
    assert not [change for change in advised if change.startswith(made.partition("=")[0])]
    if made == "zero-grad-first":
        with pytest.raises(ValueError, match="would undo the accumulation"):
            report.plan("accumulate=2")


def test_the_chunked_loss_is_the_same_loss(tmp_path):
    fit(tmp_path, accelerator="cpu")
    names = {"torch": torch}
    exec(lightning_memprof.load(tmp_path).plan("chunk=3").options[0].code, names)
    head, hidden, targets = nn.Linear(8, 20), torch.randn(2, 11, 8), torch.randint(20, (2, 11))
    targets[0, :4] = -100
    torch.testing.assert_close(
        names["chunked_loss"](head, hidden, targets), Model.loss(head, hidden, targets)
    )


def test_a_plain_loop_gets_code_for_a_plain_loop(tmp_path, no_other_models):
    def train(folder, code=""):
        model = nn.Sequential(*(Layer() for _ in range(6)))
        exec(code, {"model": model})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with lightning_memprof.record(folder):
            for _ in range(4):
                loss = model(torch.ones(1024, WIDTH)).sum()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return device(merge(folder))["peak"]["bytes"]

    train(tmp_path / "before")
    plan = lightning_memprof.load(tmp_path / "before").plan()
    assert [option.changes for option in plan.options] == [("checkpoint=*",), ("zero-grad-first",)]
    assert not [option for option in plan.options if "self" in option.code or "Trainer" in option.code]
    assert plan.options[0].peak_bytes == pytest.approx(
        train(tmp_path / "after", plan.options[0].code), rel=0.05
    )
