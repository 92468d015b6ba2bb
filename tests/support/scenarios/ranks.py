"""Trains on two CPU ranks. From step 3, rank 1 holds 48 MiB more.

Arguments: the namespace, the strategy, how to profile, the log folder, and optionally where rank 1 runs
out of memory: `step` or `hook`.
"""

import importlib
import sys

import torch

namespace, strategy, how, folder, *crash = sys.argv[1:]
L = importlib.import_module(namespace)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(512, 512)

    def training_step(self, batch, batch_idx):
        if self.global_rank == 1 and batch_idx == 3:
            self.extra = torch.ones(48 << 20, dtype=torch.uint8)  # planted
        if crash == ["step"] and self.global_rank == 1 and batch_idx == 5:
            torch.empty(1 << 60, dtype=torch.uint8)
        return self.layer(batch).sum()

    def on_train_epoch_end(self):
        if crash == ["hook"] and self.global_rank == 1:
            torch.empty(1 << 60, dtype=torch.uint8)

    def validation_step(self, batch, batch_idx):
        self.layer(batch)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    if how == "memlab":
        profiling = {"profiler": "memlab"}
    else:
        from lightning_memprof import MemProfCallback

        profiling = {"callbacks": [MemProfCallback()]}
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=1,
        logger=L.loggers.CSVLogger(folder),
        enable_checkpointing=False,
        enable_progress_bar=False,
        **profiling,
    )
    model, loader = Model(), torch.utils.data.DataLoader(torch.ones(64, 512), batch_size=4)
    trainer.fit(model, loader)
    vars(model).pop("extra", None)
    if strategy != "ddp_spawn" or how == "memlab":
        trainer.test(model, loader, verbose=False)
    if strategy != "ddp_spawn":
        trainer.validate(model, loader, verbose=False)
        trainer.predict(model, loader, return_predictions=False)
    other = {"lightning.pytorch": "pytorch_lightning", "pytorch_lightning": "lightning.pytorch"}[namespace]
    assert other not in sys.modules
