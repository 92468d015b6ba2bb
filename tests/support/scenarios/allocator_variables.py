"""A plain loop on a GPU, for the allocator's variables that the test has set. Argument: the log folder."""

import sys

import torch

import lightning_memprof

# CUDA starts inside the recording, and no backward has the script described again.
with lightning_memprof.record(sys.argv[1]) as recording:
    for _ in range(3):
        torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        recording.step()
print(any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()))
