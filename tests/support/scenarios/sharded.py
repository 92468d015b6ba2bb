"""Two CPU ranks shard two layers with FSDP2, so that the parameters are DTensors."""

import sys

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.device_mesh import init_device_mesh

try:
    from torch.distributed.fsdp import fully_shard
except ImportError:
    from torch.distributed._composable.fsdp import fully_shard

import planted


class ProcessesOnly(DDPStrategy):
    """Lightning's own sharding strategies insist on GPUs."""

    def configure_ddp(self):
        pass


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(2)))

    def configure_model(self):
        mesh = init_device_mesh("cpu", (2,))
        for module in (*self.net, self.net):
            fully_shard(module, mesh=mesh)

    def training_step(self, batch, batch_idx):
        planted.spike(64 if batch_idx == 2 else 0)
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    trainer = planted.trainer(sys.argv[1], devices=2, strategy=ProcessesOnly(), profiler="memlab")
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(10, 512)))
