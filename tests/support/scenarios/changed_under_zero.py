"""One of two CPU ranks under DeepSpeed's ZeRO-3 trains plainly, and then checkpointed: `FOLDER`."""

import sys

import deepspeed
import pytest
import torch
from changed_ranks import Block
from torch import nn

import lightning_memprof

ZERO = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
CONFIG = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": ZERO}

# DeepSpeed would compile an extension for faster collectives on one machine. gloo needs none.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
torch.distributed.init_process_group("gloo")
for name, changes in {"plain": [], "exact": ["checkpoint=*"]}.items():
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(3)))
    model[1].inner[0].requires_grad_(False)
    model[2].inner[3].requires_grad_(False)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad])
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    with pytest.raises(ValueError, match="ZeRO-3"):
        lightning_memprof.apply(model, "chunk=2")
    lightning_memprof.apply(model, changes)
    torch.manual_seed(engine.global_rank)
    for _ in range(4):
        engine.backward(engine(torch.randn(8, 16)).square().mean())
        engine.step()
    state = [*(each.ds_tensor.clone() for each in model.parameters()), *model.buffers()]
    torch.save(state, f"{sys.argv[1]}/{name} {engine.global_rank}.pt")
