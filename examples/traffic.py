"""A model that keeps GPU memory busy on one line, and copies behind the user's back on two others.

python examples/traffic.py logs/
lightning-memprof traffic logs/
"""

import sys

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


class Model(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(64, 2048)
        self.down = nn.Linear(2048, 64)
        self.scale = torch.rand(2048)  # not a buffer, so Lightning leaves it on the CPU
        self.losses: list[float] = []

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        x = self.up(batch) * self.scale.to(self.device)
        x = 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.045 * x**3)))
        loss = nn.functional.mse_loss(self.down(x), batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    rows, steps = (65536, 300) if torch.cuda.is_available() else (512, 8)
    trainer = L.Trainer(
        profiler="memlab",
        default_root_dir=sys.argv[1] if len(sys.argv) > 1 else "logs",
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), DataLoader([torch.randn(rows, 64)] * steps, batch_size=None))
