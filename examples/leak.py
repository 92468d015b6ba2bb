"""A model keeps its outputs for the epoch's end, and never clears them. Which line, and what holds them?

python examples/leak.py logs/
lightning-memprof merge logs/
"""

import sys

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memprof import MemProfCallback


class Tagger(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(2000, 32)
        self.head = nn.Linear(32, 2000)
        self.outputs: list[dict[str, torch.Tensor]] = []

    def training_step(self, tokens: torch.Tensor, batch_idx: int) -> torch.Tensor:
        logits = self.head(self.embed(tokens))
        self.outputs.append({"logits": logits.detach()})
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    trainer = L.Trainer(
        callbacks=[MemProfCallback()],
        default_root_dir=sys.argv[1] if len(sys.argv) > 1 else "logs",
        devices=1,
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Tagger(), DataLoader(torch.randint(2000, (128, 64)), batch_size=8))
