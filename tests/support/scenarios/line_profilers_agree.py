"""Prints each line's peak of allocated bytes from our LineProfiler and from pytorch_memlab's, in one run."""

import json

import pytorch_memlab
import torch

from lightning_memprof import memlab

PEAK = "allocated_bytes.all.peak"


def forward(model, batch):
    hidden = model(batch)
    scale = 2
    return (hidden * scale).square().mean()


def step(model, optimizer):
    optimizer.zero_grad()
    batch = torch.randn(32, 64, 256, device="cuda")
    loss = forward(model, batch)
    loss.backward()
    optimizer.step()


def profile():
    model = torch.nn.TransformerEncoderLayer(256, 4).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    # Theirs goes on first, so that ours can pass it every event.
    with pytorch_memlab.LineProfiler(step, forward) as theirs, memlab.LineProfiler(step, forward) as ours:
        for _ in range(3):
            step(model, optimizer)
    # On a `def` line, theirs shows the peak of whatever ran before the call.
    lines = [row for row in ours.display(columns=[PEAK]).rows if not row["code"].startswith("def ")]
    frame = theirs.display(columns=[PEAK])._line_records
    return [
        [row[PEAK] for row in lines],
        [int(frame.loc[(row["function"], row["line"]), :].iloc[0]) for row in lines],
    ]


print(json.dumps(profile()))
