"""Two ranks train a small language model plainly, and then with changes: `FOLDER STRATEGY DEVICE`.

Each rank saves its share of the weights after each fit. On a GPU, the test starts each rank as a node.
"""

import sys
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from product import QUIET
from torch import nn

from lightning_memprof import MemoryChanges

FITS = {
    "plain": [],
    "exact": ["checkpoint=layers.*", "zero-grad-first"],
    "around units": ["checkpoint=layers"],
    "rounding": ["checkpoint=layers.*.inner", "chunk=4"],
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 16))

    def forward(self, x):
        return x + self.inner(x).tanh()


class ProcessesOnly(DDPStrategy):
    """Lightning's own sharding strategies insist on GPUs."""

    def configure_ddp(self):
        pass


class Model(L.LightningModule):
    def __init__(self, file):
        super().__init__()
        self.file = file
        self.layers, self.head = nn.Sequential(*(Block() for _ in range(3))), nn.Linear(16, 64)

    def forward(self, x):
        return nn.functional.cross_entropy(self.head(self.layers(x)), (x[:, 0] > 0).long())

    def configure_model(self):
        if sys.argv[2] == "fsdp-by-hand":
            from torch.distributed.fsdp import FullyShardedDataParallel, wrap

            # As under Lightning's strategy, each BatchNorm is a unit, inside the checkpointed modules.
            policy = wrap.ModuleWrapPolicy({Block, nn.BatchNorm1d})
            self.layers = FullyShardedDataParallel(
                self.layers, auto_wrap_policy=policy, device_id=self.device
            )
        elif sys.argv[2] == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            mesh = torch.distributed.device_mesh.init_device_mesh(
                self.trainer.strategy.root_device.type, (2,)
            )
            for module in (*self.layers, self):
                fully_shard(module, mesh=mesh)

    def on_train_start(self):
        torch.manual_seed(self.global_rank)

    def training_step(self, batch, batch_idx):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def on_train_end(self):
        tensors = (getattr(each, "_local_tensor", each) for each in (*self.parameters(), *self.buffers()))
        torch.save([each.detach().cpu().clone() for each in tensors], f"{self.file} {self.global_rank}.pt")


STRATEGIES = {
    "ddp": lambda: DDPStrategy(find_unused_parameters=True, gradient_as_bucket_view=True),
    "ddp_spawn": lambda: "ddp_spawn",
    "fsdp2": ProcessesOnly,
    "fsdp-by-hand": ProcessesOnly,
    "fsdp": lambda: FSDPStrategy(auto_wrap_policy={Block}),
    "fsdp-flat": lambda: FSDPStrategy(auto_wrap_policy={Block}, use_orig_params=False),
}

if __name__ == "__main__":
    folder, strategy, device = sys.argv[1:]
    ranks = {"devices": 2} if device == "cpu" else {"devices": 1, "num_nodes": 2}
    for name, changes in FITS.items():
        if strategy == "ddp_spawn" and name not in ("plain", "exact"):
            continue
        torch.manual_seed(0)
        options = {"accelerator": device, "max_epochs": 1, "logger": False, "default_root_dir": folder}
        trainer = L.Trainer(
            strategy=STRATEGIES[strategy](), callbacks=[MemoryChanges(changes)], **ranks, **options, **QUIET
        )
        trainer.fit(Model(Path(folder, name)), torch.utils.data.DataLoader(torch.randn(64, 16), 8))
