"""The predicted largest batch, against the one that a search finds under a cap of 6 GiB."""

import bisect

import planted
import pytest
import torch
import workloads
from product import merge
from verdicts import found

pytestmark = [pytest.mark.gpu, pytest.mark.hardware]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", ["resnet50", "gpt2"])
def test_it_fits_and_is_within_a_tenth(tmp_path, name, precision):
    model = workloads.ResNet() if name == "resnet50" else workloads.GPT2(length=64)

    def fails(size):
        planted.empty_gpu()
        model.shape = (size, *model.shape[1:])
        trainer = planted.trainer(tmp_path / str(size), accelerator="cuda", precision=precision)
        try:
            trainer.fit(model, workloads.repeat(model.make_batch(), 4))
        except torch.cuda.OutOfMemoryError:
            return True
        finally:
            model.zero_grad()
            model.cpu()
        return False

    torch.cuda.set_per_process_memory_fraction((6 << 30) / torch.cuda.mem_get_info()[1])
    try:
        assert not fails(8)
        predicted = found(merge(tmp_path / "8"), "headroom")["figures"]["largest_batch"]
        largest = bisect.bisect_left(range(predicted * 2), True, lo=9, key=fails) - 1
        print(name, precision, "predicted", predicted, "found", largest)
        assert not fails(predicted)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert predicted >= 0.9 * largest
