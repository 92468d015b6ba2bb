"""One of two ranks that share a GPU over NCCL. It prints what NCCL says that it holds, if it can."""

import sys
import time

import torch
import torch.distributed as dist

import lightning_memprof

layer = torch.nn.Linear(64, 64).cuda()
optimizer = torch.optim.SGD(layer.parameters(), 0.01)
with lightning_memprof.record(sys.argv[1]):
    dist.init_process_group("nccl")
    for _ in range(8):
        layer(torch.ones(4, 64, device="cuda")).sum().backward()
        dist.all_reduce(layer.weight.grad)
        optimizer.step()
        time.sleep(0.05)
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    can_say = hasattr(backend, "memory_stats") and torch.cuda.nccl.version() >= (2, 29, 7)
    print(backend.memory_stats()["total"] if can_say else None)
dist.destroy_process_group()
