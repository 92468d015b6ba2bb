"""A plain loop whose allocator is capped by its variable. Argument: the log folder.

It prints whether the largest batch that is planned for a terabyte runs under the cap, and one a tenth larger.
"""

import sys

import torch

import lightning_memprof

WIDTH = 1 << 18


def train(batch):
    model = torch.nn.Sequential(torch.nn.Linear(8, WIDTH), torch.nn.Tanh()).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for samples in torch.utils.data.DataLoader(torch.ones(4 * batch, 8), batch):
        model(samples.cuda()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def runs(batch):
    # A new process makes cuBLAS's workspaces during its first step, where they split the free blocks.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    try:
        train(batch)
    except torch.OutOfMemoryError:
        return False
    return True


with lightning_memprof.record(sys.argv[1]):
    train(32)
largest = lightning_memprof.load(sys.argv[1]).plan(fit=1 << 40).largest_batch
print(runs(largest), runs(int(largest * 1.1)))
