"""A C++ exception passes through the hook on autograd's nodes. Whether it can depends on the build."""

import sys

import torch

import lightning_memprof

with lightning_memprof.record(sys.argv[1]):
    weights = torch.ones(1 << 18, requires_grad=True)
    changed = weights.exp()
    loss = changed.sum()
    changed.add_(1)
    try:
        loss.backward()
    except RuntimeError as error:
        message = str(error)

assert "modified by an inplace operation" in message
(rank,) = lightning_memprof.load(sys.argv[1]).to_dict()["ranks"]
assert not any("unwinder" in note for note in rank["notes"]), rank["notes"]
