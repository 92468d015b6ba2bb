"""Trains on two GPUs. Arguments: the log folder, and how rank 1 comes to use GPU 0.

`load`: by torch.load. `early`: before its device is set. `parallel`: for a part of its model. `never`.
"""

import sys
from pathlib import Path

import planted
import torch
from lightning.pytorch.strategies import DDPStrategy
from product import MIB

folder, how = Path(sys.argv[1]), sys.argv[2]


class Model(planted.Tiny):
    def on_fit_start(self):
        if how == "load":
            if self.global_rank == 0:
                torch.save(torch.ones(16 * MIB, device=self.device), folder / "weights.pt")
            self.trainer.strategy.barrier()
            self.loaded = torch.load(folder / "weights.pt")  # load
        if how == "parallel":
            self.far = torch.nn.Linear(8, 8, device=f"cuda:{1 - self.global_rank}")

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if how == "parallel":
            self.far(batch.to(self.far.weight.device)).sum().backward()
        return loss


if how == "early":
    torch.zeros(1, device="cuda")
gloo = DDPStrategy(process_group_backend="gloo")
planted.trainer(folder, accelerator="cuda", devices=2, strategy=gloo).fit(Model(), planted.loader(8))
