"""Trains each `model:precision` in turn, and prints what torch and nvidia-smi say of each as JSON."""

import json
import subprocess
import sys
from pathlib import Path

import lightning as L
import planted
import torch
import workloads
from product import MIB, QUIET

from lightning_memprof import MemProfCallback


def nvidia_smi(query):
    text = subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader,nounits"], text=True)
    return [[cell.strip() for cell in line.split(",")] for line in text.splitlines()]


def block_bytes(tensors):
    """The allocator rounds sizes up, and may hand out a block whose remainder is too small to split."""
    if torch.cuda.get_allocator_backend() != "native":
        return None
    sizes = {}
    for segment in torch.cuda.memory_snapshot():
        sizes |= {block["address"]: block["size"] for block in segment["blocks"]}
    return sum(sizes[address] for address in {t.untyped_storage().data_ptr() for t in tensors if t.is_cuda})


class Witness(L.Callback):
    def on_train_end(self, trainer, model):
        uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
        (gpu,) = [row for row in nvidia_smi("--query-gpu=uuid,memory.used,memory.reserved") if row[0] == uuid]
        state = [value for state in trainer.optimizers[0].state.values() for value in state.values()]
        self.truth = {
            "uuid": uuid,
            "used": int(gpu[1]) * MIB,
            "driver_reserved": int(gpu[2]) * MIB,
            "processes": {
                pid: int(size) * MIB for pid, size in nvidia_smi("--query-compute-apps=pid,used_memory")
            },
            "peak": torch.cuda.max_memory_allocated(),
            "peak_reserved": torch.cuda.max_memory_reserved(),
            "reserved": torch.cuda.memory_reserved(),
            "parameters": block_bytes(model.parameters()),
            "buffers": block_bytes(model.buffers()),
            "optimizer_state": block_bytes(state),
        }


def train(folder, name, precision):
    model, witness = workloads.BY_NAME[name](), Witness()
    callbacks = [MemProfCallback(folder), witness]
    trainer = L.Trainer(
        accelerator="cuda",
        devices=1,
        precision=precision,
        max_steps=6,
        logger=False,
        callbacks=callbacks,
        **QUIET,
    )
    trainer.fit(model, workloads.repeat(model.make_batch(), 6))
    return witness.truth


truths = {}
for case in sys.argv[2:]:
    truths[case] = train(Path(sys.argv[1], case), *case.split(":"))
    planted.empty_gpu()
print(json.dumps(truths))
