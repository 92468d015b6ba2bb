"""Keeps 4 MiB a step. In step 5 it takes 256 MiB more, says so, and hangs until it is killed."""

import sys
import time

import planted
import torch


class Model(planted.Tiny):
    def training_step(self, batch, batch_idx):
        self.kept.append(torch.empty(4 << 20, dtype=torch.uint8))  # leak
        if batch_idx == 5:
            self.kept.append(torch.empty(256 << 20, dtype=torch.uint8))  # last straw
            print("hanging", flush=True)
            time.sleep(600)
        return super().training_step(batch, batch_idx)


planted.trainer(sys.argv[1]).fit(Model(), planted.loader(10))
