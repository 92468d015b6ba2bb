"""Step time and peak with `checkpoint` and `chunk`, beside a plain step and torch's own checkpoint.

    python tests/bench/changes_cost.py [--rounds 7]

The small Llama is bound by Python, and shows the cost of a call. The large one needs a GPU.
"""

import argparse
import contextlib
import functools
import statistics
import time

import torch
import transformers
from torch.utils.checkpoint import checkpoint

import lightning_memprof

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Width, words, and a batch's shape.
SIZES = {"small": (64, 1000, (2, 16)), "large": (2048, 32_000, (4, 2048))}
LAYERS = "checkpoint=model.layers.*"


@contextlib.contextmanager
def torchs_checkpoint(model):
    for layer in model.model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    yield
    for layer in model.model.layers:
        del layer.forward


WAYS = {
    "plain": contextlib.nullcontext,
    "torch.utils.checkpoint": torchs_checkpoint,
    "checkpoint": lambda model: lightning_memprof.apply(model, LAYERS),
    "chunk=8": lambda model: lightning_memprof.apply(model, "chunk=8"),
    "checkpoint chunk=8": lambda model: lightning_memprof.apply(model, LAYERS, "chunk=8"),
}


def step(model, optimizer, tokens):
    start = time.perf_counter()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    return time.perf_counter() - start


def measure(name, rounds):
    width, words, shape = SIZES[name]
    sizes = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "vocab_size": words,
        "num_hidden_layers": 12,
    }
    with torch.device(DEVICE):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=16, **sizes))
        tokens = torch.randint(words, shape)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    firsts, times, peaks = {way: [] for way in WAYS}, {way: [] for way in WAYS}, {}
    for _ in range(rounds):
        for way, change in WAYS.items():
            if DEVICE == "cuda":
                torch.cuda.reset_peak_memory_stats()
            with change(model):
                first, *later = (step(model, optimizer, tokens) for _ in range(6))
            firsts[way].append(first)
            times[way] += later
            peaks[way] = f"{torch.cuda.max_memory_allocated() / 2**30:.2f} GiB" if DEVICE == "cuda" else ""
    for way in WAYS:
        first, later, plain = map(statistics.median, (firsts[way], times[way], times["plain"]))
        figures = f"{later * 1e3:6.1f} ms {later / plain:6.3f}  first step {first * 1e3:6.1f} ms"
        print(f"{name:6} {way:23} {figures}  {peaks[way]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    for size in SIZES if DEVICE == "cuda" else ["small"]:
        measure(size, parser.parse_args().rounds)
