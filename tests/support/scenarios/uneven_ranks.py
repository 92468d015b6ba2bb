"""Trains each of `CASES` on two CPU ranks, into a folder of its name under the argument."""

import sys
from pathlib import Path

import planted
import torch
import torch._dynamo  # Once, and not in each child.
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.strategies import DDPStrategy
from product import MIB
from torch.utils.data import DataLoader


class Model(planted.Tiny):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.weights = torch.nn.ParameterList(
            torch.ones(MIB) for _ in range(8 * case.startswith(("buckets", "small")))
        )

    def on_before_batch_transfer(self, batch, dataloader_idx):
        long = self.case == "long" and (self.global_rank, self.global_step) == (1, 7)
        return batch.repeat(8 if long else 1, 1)

    def training_step(self, batch, batch_idx):
        if self.global_rank == 0:
            if self.case == "growing" and batch_idx >= 3:
                self.kept.append(torch.empty(8 * MIB, dtype=torch.uint8))  # growing
            if self.case in ("constant", "small") and batch_idx == 2:
                size = 64 * MIB if self.case == "constant" else MIB
                self.samples = torch.empty(size, dtype=torch.uint8)  # samples
        wide = self.layer(batch).repeat(1, 1 << 17).relu()  # wide
        if self.case == "buckets under activations":
            planted.spike(256)
        return wide.mean() + sum(weight.sum() for weight in self.weights)

    def on_train_batch_start(self, batch, batch_idx):
        if self.case == "buckets under activations":
            self.zero_grad()


CASES = ["constant", "growing", "long", "small", "buckets", "buckets as views", "buckets under activations"]

if __name__ == "__main__":
    # gloo's thread releases this check's 8 bytes in its own time, so they might or might not be in a peak.
    _TrainingEpochLoop._broadcast_sigterm_tensor = lambda self: None
    for case in CASES:
        strategy = DDPStrategy(start_method="fork", gradient_as_bucket_view=case == "buckets as views")
        trainer = planted.trainer(Path(sys.argv[1], case), devices=2, strategy=strategy)
        trainer.fit(Model(case), DataLoader(torch.ones(2 * (4 if "buckets" in case else 12), 8)))
