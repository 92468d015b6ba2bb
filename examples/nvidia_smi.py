"""The tensors that this script can list add up to 155 MiB, and nvidia-smi shows many GB. Why?

python examples/nvidia_smi.py logs/
lightning-memprof merge logs/ --rank 0
"""

import sys

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memprof import MemProfCallback

VOCABULARY = 8000


class LanguageModel(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 320)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(320, 5, 1280, batch_first=True) for _ in range(4))
        )
        self.head = nn.Linear(320, VOCABULARY)

    def training_step(self, tokens: torch.Tensor, batch_idx: int) -> torch.Tensor:
        hidden = self.layers(self.embed(tokens))
        logits = self.head(hidden)
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    rows = 128 if torch.cuda.is_available() else 1
    # Batches of changing length leave the allocator with cached blocks that do not fit.
    batches = [torch.randint(VOCABULARY, (rows, length)) for length in (384, 448, 512, 416, 480)]
    trainer = L.Trainer(
        callbacks=[MemProfCallback()],
        default_root_dir=sys.argv[1] if len(sys.argv) > 1 else "logs",
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(LanguageModel(), DataLoader(batches, batch_size=None))
