"""The model as a plain loop. ported.py says how to compare the two."""

import torch
from model import loss_of, make_loader, make_model

model = make_model()
optimizer = torch.optim.AdamW(model.parameters())
for batch in make_loader():
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()
