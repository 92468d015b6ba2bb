"""One rank of a job with 16 MiB of weights: `STACK FOLDER [oom]`. Each rank is a node of its own on one GPU.

It trains with the profiler, without it, and with a leak, and prints what torch says of the first fit.
"""

import json
import os
import sys

import lightning as L
import planted
import torch
from lightning.pytorch import strategies
from product import MIB, QUIET
from torch import nn
from torch.distributed.tensor import parallel

STACK, FOLDER, *HOW = sys.argv[1:]
RANK, RANKS = int(os.environ["NODE_RANK"]), int(os.environ["WORLD_SIZE"])
BACKEND = "gloo" if "SIMULATED_GPU_STATE" in os.environ else "nccl"
STEPS, BUCKET = 12, 1 << 20

if BACKEND == "gloo":
    # ZeRO-3 prints the weights, and to format them takes kernels that compute.
    nn.Parameter.__repr__ = lambda _: "Parameter"


def strategy():
    if STACK.startswith("zero"):
        zero = {"stage": int(STACK[4]), "reduce_bucket_size": BUCKET, "stage3_param_persistence_threshold": 0}
        if STACK.endswith("offload"):
            zero["offload_optimizer"] = {"device": "cpu"}
        config = {
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
            "train_micro_batch_size_per_gpu": 8,
        }
        return strategies.DeepSpeedStrategy(config=config, process_group_backend=BACKEND)
    if STACK == "fsdp":
        return strategies.FSDPStrategy(auto_wrap_policy={nn.Linear}, process_group_backend=BACKEND)
    if STACK == "ddp":
        return strategies.DDPStrategy(process_group_backend=BACKEND)
    data, tensor = (1, RANKS) if STACK == "tensor" else (RANKS, 1)
    return strategies.ModelParallelStrategy(
        data_parallel_size=data, tensor_parallel_size=tensor, process_group_backend=BACKEND
    )


class Model(L.LightningModule):
    def __init__(self, leaks=False):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(4)))
        self.leaks, self.kept, self.losses = leaks, [], []

    def configure_model(self):
        if STACK == "fsdp2":
            for module in (*self.net, self.net):
                torch.distributed.fsdp.fully_shard(module, mesh=self.device_mesh["data_parallel"])
        if STACK == "tensor":
            styles = [parallel.ColwiseParallel, parallel.RowwiseParallel] * 2
            plan = {str(index): style() for index, style in enumerate(styles)}
            parallel.parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

    def training_step(self, batch, batch_idx):
        if self.leaks:
            self.kept.append(torch.empty((RANK + 1) * 4 * MIB, dtype=torch.uint8, device=self.device))  # leak
        if HOW and RANK == 1 and batch_idx == 3:
            torch.empty(1 << 40, dtype=torch.uint8, device=self.device)  # oom
        return self.net(batch).square().mean()

    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 3 and not self.leaks:
            # It puts the peak where weights, gradients and state are all alive.
            planted.spike(128, self.device)

    def on_train_end(self):
        self.peak = torch.cuda.max_memory_allocated()
        local = (getattr(each, "ds_tensor", each) for each in self.parameters())
        local = (each.to_local() if hasattr(each, "to_local") else each for each in local)
        self.weights = [each.detach().cpu().numpy().tobytes() for each in local]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), foreach=False)


def fit(folder, **how):
    planted.empty_gpu()
    options = {
        "accelerator": "cuda",
        "devices": 1,
        "num_nodes": RANKS,
        "strategy": strategy(),
        "max_epochs": 1,
    }
    trainer = planted.trainer(folder, **options) if folder else L.Trainer(logger=False, **QUIET, **options)
    model = Model(**how)
    # It has no length: Lightning would add the ranks' lengths up on the GPU, which may be simulated.
    trainer.fit(model, iter(torch.randn(STEPS, 8, 1024)))
    return model.peak, model.weights


if __name__ == "__main__":
    peak, weights = fit(f"{FOLDER}/healthy")
    print(json.dumps({"peak": peak, "same_weights": fit(None)[1] == weights}))
    fit(f"{FOLDER}/leak", leaks=True)
