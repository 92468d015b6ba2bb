"""Two CPU ranks train eight wide layers with DDP: `FOLDER [CODE]`. The code may add arguments to the Trainer."""

import sys

import planted
import torch

if __name__ == "__main__":
    arguments = {"devices": 2, "strategy": "ddp"}
    exec("".join(sys.argv[2:]), {"Trainer": lambda _, **more: arguments.update(more)})
    model = planted.Tiny()
    model.layer = torch.nn.Sequential(torch.nn.Linear(8, 512), *(torch.nn.Linear(512, 512) for _ in range(8)))
    model.configure_optimizers = lambda: torch.optim.Adam(model.parameters())
    planted.trainer(sys.argv[1], **arguments).fit(model, torch.utils.data.DataLoader(torch.ones(8 * 512, 8), batch_size=512))
