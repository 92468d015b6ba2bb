"""Trains for 8 steps on one GPU, and prints a digest of the weights and torch's peak counters.

Arguments: the case, and a log folder if the job is to be profiled.
"""

import hashlib
import json
import sys
import time

import lightning as L
import torch
from lightning.pytorch.strategies import FSDPStrategy
from product import QUIET

case, *folder = sys.argv[1:]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256)
        )
        self.graph = None

    def on_train_start(self):
        if case == "graphed":
            torch.cuda.make_graphed_callables(self.net, (torch.ones(16, 256, device=self.device),))
        elif case == "reduce-overhead":
            self.net.compile(mode=case)

    def training_step(self, batch, batch_idx):
        # Step 2 is one whose traffic is estimated. The capture forbids unsafe CUDA calls on every
        # thread, and lasts long enough for the profiler's threads to run.
        if case == "captured" and batch_idx == 2:
            self.source, self.graph = torch.zeros_like(batch), torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.result = self.source.clone().sin()
                time.sleep(1.5)
        if self.graph is not None:
            self.source.copy_(batch)
            self.graph.replay()
            batch = self.result.clone()
        return self.net(batch).square().mean()

    def on_train_end(self):
        self.peaks = {"peak": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
        weights = [weight.detach().cpu().numpy().tobytes() for weight in self.trainer.model.parameters()]
        self.digest = hashlib.sha256(b"".join(weights)).hexdigest()

    def configure_optimizers(self):
        return torch.optim.Adam(self.trainer.model.parameters())


if __name__ == "__main__":
    options = {"strategy": FSDPStrategy(auto_wrap_policy={torch.nn.Linear})} if case == "fsdp" else {}
    if folder:
        options |= {"profiler": "memlab", "default_root_dir": folder[0]}
    torch.manual_seed(0)
    model, loader = Model(), torch.utils.data.DataLoader(torch.randn(128, 256), batch_size=16)
    trainer = L.Trainer(
        accelerator="cuda", devices=1, max_epochs=1, deterministic=True, logger=False, **QUIET, **options
    )
    trainer.fit(model, loader)
    print(json.dumps({"weights": model.digest, **model.peaks}))
