"""A job runs out of memory on an innocent line. The post-mortem beside the traceback names the cause.

    python examples/oom.py logs/

It caps its own memory at about 1 GiB, so that it fails soon.
"""

import resource
import sys
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memprof import MemProfCallback

CAP = 1 << 30


class Regressor(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4096), nn.ReLU())
        self.activity = torch.tensor(0.0)

    def on_train_start(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.mem_get_info()[1])
        else:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + CAP, resource.getrlimit(resource.RLIMIT_AS)[1]))

    def training_step(self, points: torch.Tensor, batch_idx: int) -> torch.Tensor:
        hidden = self.net(points)
        self.activity = self.activity + hidden.tanh().mean()
        return hidden.square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    trainer = L.Trainer(
        callbacks=[MemProfCallback()],
        default_root_dir=sys.argv[1] if len(sys.argv) > 1 else "logs",
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Regressor(), DataLoader(torch.rand(100 * 2560, 4), batch_size=2560))
