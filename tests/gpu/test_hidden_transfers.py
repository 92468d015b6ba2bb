"""Which copies and waits are findings, in how many steps they are said to happen, and what is advised."""

import lightning as L
import planted
import pytest
import torch
import torch.distributed as dist
from product import MIB, cli, device, merge, row_at
from torch.distributed.fsdp import FullyShardedDataParallel
from verdicts import assert_at, assert_healthy, found, only_warning

import lightning_memprof

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("empty_gpu", "no_other_models")]

STEPS = 8


class Working(planted.Tiny):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.work(self, loss)
        return loss


def fit(folder, work, **options):
    planted.trainer(folder, accelerator="cuda", **options).fit(Working(work), planted.loader(STEPS))
    return merge(folder)


def read(loss, times=1):
    for _ in range(times):
        loss.item()  # read


def test_many_waits_in_two_steps_are_not_averaged(tmp_path):
    report = fit(tmp_path, lambda model, loss: read(loss, 50 * (model.global_step in (2, 5))))
    assert_healthy(report, "hidden-transfer")
    row = row_at(device(report)["waits"], __file__, "read")
    assert (row["count"], row["active_steps"], row["steps"]) == (100, 2, STEPS)
    each_step, some_steps = cli("traffic", tmp_path).stdout.split("in only some steps")
    assert ("loss.item()" in each_step, "loss.item()" in some_steps) == (False, True)


def test_a_line_with_two_callers_has_the_steps_of_both(tmp_path):
    def work(model, loss):
        if model.global_step < 4:
            read(loss, 40 if model.global_step == 0 else 1)
        if 3 <= model.global_step < 7:
            read(loss)

    message = only_warning(fit(tmp_path, work), "hidden-transfer")["message"]
    assert message.startswith("In 7 of 8 steps, ")
    assert "copies at least 4 B to the host and waits for the GPU at least once" in message


def test_validation_is_counted_in_its_own_batches(tmp_path):
    class Validating(planted.Tiny):
        def validation_step(self, batch, batch_idx):
            read(batch.sum())

    trainer = planted.trainer(tmp_path, accelerator="cuda", max_epochs=3)
    trainer.fit(Validating(), planted.loader(2), planted.loader(2))
    report = merge(tmp_path)
    assert_healthy(report)
    assert found(report, "hidden-transfer")["message"].startswith("In every validation batch, ")
    assert row_at(device(report)["waits"], __file__, "read")["steps"] == 6


@pytest.mark.parametrize(
    ("work", "every", "advised"),
    [
        (lambda model, loss: model.log("number", 1.5), 50, "uploads each number"),
        (lambda model, loss: model.log("loss", loss), 1, "log_every_n_steps"),
    ],
)
def test_logging_is_advised_on_what_it_does(tmp_path, work, every, advised):
    logger = L.pytorch.loggers.CSVLogger(tmp_path)
    fix = found(fit(tmp_path, work, logger=logger, log_every_n_steps=every), "hidden-transfer")["fix"]
    assert [each for each in ("uploads each number", "log_every_n_steps", "prog_bar") if each in fix] == [
        advised
    ]


def loop(folder, model, batches_a_step=1, after_step=lambda loss: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with lightning_memprof.record(folder):
        for turn, batch in enumerate(torch.ones(STEPS * batches_a_step, MIB // 64, 32), 1):
            loss = model(batch.to("cuda")).sum()  # upload
            loss.backward()
            if turn % batches_a_step == 0:
                optimizer.step()
                optimizer.zero_grad()
                after_step(loss)
    return merge(folder)


def test_a_plain_loops_upload_under_accumulation(tmp_path):
    report = loop(tmp_path, torch.nn.Linear(32, 1, device="cuda"), batches_a_step=4)
    assert_healthy(report, "hidden-transfer")
    uploads = [row for row in device(report)["transfers"] if row["batch_upload"]]
    assert sum(row["bytes"] for row in uploads) == STEPS * 4 * 2 * MIB


def test_a_plain_loop_is_not_told_of_lightning(tmp_path):
    report = loop(tmp_path, torch.nn.Linear(32, 1, device="cuda"), after_step=read)
    finding = only_warning(report, "hidden-transfer")
    assert_at(finding, __file__, "read")
    assert finding["message"].startswith("In every step, ")
    assert "self." not in finding["fix"]


@pytest.fixture
def one_rank_of_two():
    """Its collectives do nothing."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    dist.init_process_group("fake", rank=0, world_size=2, store=dist.HashStore())
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank_of_two")
def test_fsdps_own_waits_are_listed_and_are_no_finding(tmp_path):
    layers = (FullyShardedDataParallel(torch.nn.Linear(32, 32), device_id=0) for _ in range(4))
    report = loop(tmp_path, FullyShardedDataParallel(torch.nn.Sequential(*layers), device_id=0))
    assert_healthy(report, "hidden-transfer")
    assert any(row["via"] == "fsdp" and row["active_steps"] == STEPS for row in device(report)["waits"])
