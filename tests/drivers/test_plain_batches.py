"""A plain loop's batch, where it comes from a DataLoader."""

import pytest
import torch
from product import MIB, device
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from verdicts import assert_healthy, on_each_device, only_warning

import lightning_memprof

pytestmark = pytest.mark.usefixtures("no_other_models")
WIDTH = 256


def loader(size, batches):
    samples = torch.ones(1, 96, WIDTH).expand(size * batches, -1, -1)
    return DataLoader(TensorDataset(samples, torch.zeros(1).expand(size * batches)), size)


def train(folder, where="cpu", size=8, eval_size=None, accumulate=1):
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))).to(
        where
    )
    optimizer = torch.optim.Adam(model.parameters())
    with lightning_memprof.record(folder):
        for _ in range(2):
            for step, (samples, _) in enumerate(loader(size, 4 * accumulate)):
                model(samples.to(where)).mean().backward()
                if (step + 1) % accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            with torch.no_grad():
                for samples, _ in loader(eval_size, 2) if eval_size else ():
                    model(samples.to(where))
    return lightning_memprof.load(folder)


def peak(report):
    return device(report.to_dict())["peak"]


@on_each_device
def test_a_large_batch_of_evaluation_is_a_spike_and_the_advice_holds(tmp_path, accelerator):
    if accelerator == "cuda":
        import planted

        planted.empty_gpu()
    report = train(tmp_path / "before", accelerator, eval_size=512)
    spike = only_warning(report.to_dict(), "phase-spike")
    assert peak(report)["phase"] == "validation"
    assert peak(report)["by_category"]["inputs"] // MIB == 512 * 96 * WIDTH * 4 // MIB
    (change,) = spike["changes"]
    after = train(tmp_path / "after", accelerator, eval_size=int(change.removeprefix("eval-batch=")))
    assert peak(report)["bytes"] - spike["saves_bytes"] == pytest.approx(peak(after)["bytes"], rel=0.03)
    assert_healthy(after.to_dict())


@pytest.mark.parametrize("accumulate", [1, 3])
def test_another_batch_is_predicted(tmp_path, accumulate):
    report = train(tmp_path / "before", accumulate=accumulate)
    (option,) = report.plan("batch=24").options
    assert f"{24 * accumulate} samples in an optimizer's step, not {8 * accumulate}" in option.cost
    after = train(tmp_path / "after", size=24, accumulate=accumulate)
    assert option.peak_bytes == pytest.approx(peak(after)["bytes"], rel=0.01)


def test_a_loader_that_only_set_up_used_says_nothing_of_the_batch(tmp_path):
    model = nn.Linear(WIDTH, WIDTH)
    optimizer = torch.optim.SGD(model.parameters())
    with lightning_memprof.record(tmp_path):
        everything = torch.cat([samples for samples, _ in loader(8, 4)])
        for _ in range(5):
            model(everything).sum().backward()
            optimizer.step()
    with pytest.raises(ValueError, match="only known if each comes from a DataLoader"):
        lightning_memprof.load(tmp_path).plan("batch=4")
