"""Two CPU ranks under Fabric, of which rank 1 keeps 48 MiB: `STRATEGY [FOLDER]`. A folder adds a callback."""

import sys

import torch
from lightning.fabric import Fabric


def train(fabric):
    _ballast = torch.ones(fabric.global_rank * 48 << 20, dtype=torch.uint8)
    model = torch.nn.Linear(8, 8)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
    for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.ones(16, 8), 2)):
        fabric.backward(model(batch).sum())
        optimizer.step()


if __name__ == "__main__":
    strategy, *folder = sys.argv[1:]
    if folder:
        from lightning_memprof import MemProfCallback
    fabric = Fabric(
        accelerator="cpu", devices=2, strategy=strategy, callbacks=[MemProfCallback(each) for each in folder]
    )
    if strategy == "ddp":
        fabric.launch()
        train(fabric)
    else:
        fabric.launch(train)
