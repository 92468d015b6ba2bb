"""Two ranks train one model, and rank 0 alone keeps samples to log. Which is heavier, and why?

    python examples/imbalance.py logs/
    lightning-memprof merge logs/

It uses two GPUs if there are two, shares one if there is one, and otherwise runs on the CPU.
"""

import os
import socket
import subprocess
import sys
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_memprof import MemProfCallback


class Autoencoder(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU())
        self.decoder = nn.Conv2d(16, 3, 3, padding=1)
        self.previews: list[torch.Tensor] = []

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        (images,) = batch
        restored = self.decoder(self.encoder(images))
        if self.trainer.is_global_zero and batch_idx >= 4:
            self.previews.append(torch.cat([images, restored.detach()], dim=3))
        return nn.functional.mse_loss(restored, images)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def train(log_dir: str, **placement: Any) -> None:
    images = DataLoader(TensorDataset(torch.rand(640, 3, 96, 96)), batch_size=16)
    trainer = L.Trainer(
        callbacks=[MemProfCallback()],
        default_root_dir=log_dir,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **placement,
    )
    trainer.fit(Autoencoder(), images)


def launch_as_two_nodes() -> int:
    """Lightning will not put two ranks of one node on one GPU, so each rank plays a node."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *sys.argv]
    ranks = [subprocess.Popen(command, env=os.environ | shared | {"NODE_RANK": rank}) for rank in "01"]
    return max(abs(rank.wait()) for rank in ranks)


if __name__ == "__main__":
    log_dir = sys.argv[1] if len(sys.argv) > 1 else "logs"
    if torch.cuda.device_count() != 1:
        train(log_dir, accelerator="cuda" if torch.cuda.is_available() else "cpu", devices=2, strategy="ddp")
    elif "NODE_RANK" in os.environ:
        gloo = DDPStrategy(process_group_backend="gloo")
        train(log_dir, accelerator="cuda", devices=1, num_nodes=2, strategy=gloo)
    else:
        sys.exit(launch_as_two_nodes())
