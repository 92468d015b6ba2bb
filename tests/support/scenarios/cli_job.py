"""A LightningCLI program that never imports the profiler."""

import planted
from lightning.pytorch.cli import LightningCLI


class Model(planted.Tiny):
    def train_dataloader(self):
        return planted.loader()


if __name__ == "__main__":
    LightningCLI(Model)
