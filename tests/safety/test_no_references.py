"""No Python code runs while the profiler refers to one of the job's arrays, so no thread of the job can."""

import sys

import lightning as L
import numpy as np
import planted
import pytest
import torch
from forked import merge_here
from product import MIB

import lightning_memprof

STEPS = 24
# The job's code names each array, and so do its variables.
GLOBAL = np.ones(4)


class Keeping(L.Callback):
    def on_before_zero_grad(self, *_):
        self.array[0] = 1


@pytest.mark.usefixtures("no_other_models")
@pytest.mark.parametrize("loop", ["lightning", "script"])
def test_reference_counts_are_the_jobs_own_at_every_call(tmp_path, loop):
    class Model(planted.Tiny):
        def training_step(self, batch, batch_idx):
            self.kept.append((torch.ones(MIB), np.ones(MIB // 4)))
            self.array[0] = GLOBAL[0] = captured[0] = 1
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return optimizer

    def counts():
        arrays = (model.array, model.layer.array, model.nested[0]["array"], optimizer.array, callback.array)
        return list(map(sys.getrefcount, (*arrays, GLOBAL, captured)))

    def watch(frame, event, _):
        if event == "call" and counts() != expected:
            culprits.add(f"{frame.f_code.co_filename}:{frame.f_lineno}")

    model, callback, captured, culprits = Model(), Keeping(), np.ones(4), set()
    optimizer = torch.optim.SGD(model.parameters())
    model.array, model.layer.array, optimizer.array, callback.array = (np.ones(4) for _ in range(4))
    model.nested = [{"array": np.ones(4)}]
    trainer, expected = planted.trainer(tmp_path, callbacks=[callback]), counts()
    sys.setprofile(watch)
    try:
        if loop == "lightning":
            trainer.fit(model, planted.loader(STEPS))
        else:
            with lightning_memprof.record(tmp_path):
                for batch in planted.loader(STEPS):
                    model.training_step(batch, 0).backward()
                    optimizer.step()
    finally:
        sys.setprofile(None)
    assert culprits == set()
    assert "model.kept[*][0]" in [finding["holder"] for finding in merge_here(tmp_path)["findings"]]
