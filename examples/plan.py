"""A language model runs out of memory on its first long batch. The post-mortem says what would fit.

    python examples/plan.py logs/
    lightning-memprof plan logs/
    python examples/plan.py logs/ 'checkpoint=blocks.*'

It caps its own memory at about 512 MiB. Given the change that is advised, it runs to the end.
"""

import ctypes
import resource
import sys
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memprof import MemoryChanges, MemProfCallback

CAP = 1 << 29
M_MMAP_THRESHOLD = -3
WORDS, WIDTH = 256, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 8 * WIDTH), nn.GELU(), nn.Linear(8 * WIDTH, WIDTH))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.mlp(self.norm(hidden))


class Language(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.Sequential(*(Block() for _ in range(12)))

    def on_train_start(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.mem_get_info()[1])
        else:
            # As on a GPU, a released tensor must make room. glibc would keep those under 32 MiB for itself.
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + CAP, resource.getrlimit(resource.RLIMIT_AS)[1]))

    def training_step(self, tokens: torch.Tensor, batch_idx: int) -> torch.Tensor:
        logits = self.head(self.blocks(self.embed(tokens)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    trainer = L.Trainer(
        callbacks=[MemProfCallback(), MemoryChanges(sys.argv[2:])],
        default_root_dir=sys.argv[1] if len(sys.argv) > 1 else "logs",
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    batches = [torch.randint(WORDS, (32, length)) for length in (32, 48, 32, 384, 32)]
    trainer.fit(Language(), DataLoader(batches, batch_size=None))
