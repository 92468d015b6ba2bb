"""My model needs more memory since I ported it to Lightning. Where? Neither script knows of the profiler.

    lightning-memprof run --dir logs/plain examples/port/plain.py
    lightning-memprof run --dir logs/ported examples/port/ported.py
    lightning-memprof diff logs/plain logs/ported

The diff shows 32 MiB more of `communication`, from `ddp`: its buckets are a second copy of the
gradients, and DDPStrategy(gradient_as_bucket_view=True) wins that back. Forward needs another 32 MiB,
because Lightning releases the last step's gradients after forward, and the plain loop before it.
"""

import lightning as L
import torch
from model import loss_of, make_loader, make_model


class Ported(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = make_model()

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return loss_of(self.net, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(Ported(), make_loader())
