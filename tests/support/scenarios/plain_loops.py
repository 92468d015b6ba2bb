"""Loops with no Lightning. They have a process each, since all of its tensors count in their peak."""

import sys

import torch
from torch import nn

import lightning_memprof


def train(device, validates=False):
    # Deep enough to outweigh cuBLAS's workspaces.
    model = nn.Sequential(nn.Linear(8, 256), *(nn.Tanh() for _ in range(32))).to(device)
    optimizer = torch.optim.SGD(model.parameters())
    batch = torch.ones(8192, 8, device=device)
    for _ in range(4):
        model(batch).sum().backward()
        optimizer.step()
        if validates:
            sum(model(batch).mean() for _ in range(2)).item()


def folds(device):
    models = []
    for _ in range(8):
        models.append(nn.Linear(2048, 2048).to(device))
        optimizer = torch.optim.SGD(models[-1].parameters(), foreach=False)
        for _ in range(4):
            models[-1](torch.ones(2048, device=device)).sum().backward()
            optimizer.step()


if __name__ == "__main__":
    folder, device, loop = sys.argv[1:]
    with lightning_memprof.record(folder):
        if loop == "folds":
            folds(device)
        else:
            train(device, validates=loop == "validates")
