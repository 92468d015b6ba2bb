"""One model and its data, for plain.py and ported.py."""

import torch
from torch import nn
from torch.utils.data import DataLoader


def make_model() -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()) for _ in range(8)))


def make_loader() -> DataLoader[torch.Tensor]:
    return DataLoader(torch.randn(128, 1024), batch_size=8)


def loss_of(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(batch), batch)
