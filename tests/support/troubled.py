"""Real jobs with findings, for the outputs to show."""

import planted
import pytest
import torch
from product import MIB


class Gathers(planted.Tiny):
    """A phase-spike, of which a leak is a symptom: validation keeps 80 MiB, and then joins it."""

    def validation_step(self, batch, batch_idx):
        self.kept.append(torch.ones(MIB // 2))  # kept

    def on_validation_epoch_end(self):
        torch.cat(self.kept)
        self.kept.clear()


class RunsOut(planted.Tiny):
    """Keeps 4 MiB a step, and asks for too much in step 29."""

    def training_step(self, batch, batch_idx):
        self.kept.append(torch.ones(MIB))  # leak
        if batch_idx == 29:
            torch.empty(1 << 50)
        return super().training_step(batch, batch_idx)


def gathers(folder):
    planted.trainer(folder).fit(Gathers(), planted.loader(), planted.loader(40))
    return folder


def runs_out(folder):
    with pytest.raises(RuntimeError, match="allocate"):
        planted.trainer(folder).fit(RunsOut(), planted.loader(40))
    return folder
