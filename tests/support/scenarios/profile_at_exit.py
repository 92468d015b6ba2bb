"""A script with no Lightning that is interrupted while `@profile` is on."""

import sys

import torch


def refuse(*_):
    raise AssertionError("the profiler touched torch's cache or its counters")


torch.cuda.empty_cache = torch.cuda.reset_peak_memory_stats = refuse
tracer = sys.gettrace()

from lightning_memprof.memlab import clear_global_line_profiler, profile, set_target_gpu  # noqa: E402

assert sys.gettrace() is tracer
assert not {"lightning", "pytorch_lightning", "pandas", "IPython"} & sys.modules.keys()
set_target_gpu("cpu")


@profile
def forgotten():
    pass


forgotten()
clear_global_line_profiler()


@profile
def kept(size):
    return torch.empty(size << 20, dtype=torch.uint8)


kept(2)
kept(4)
assert not torch.cuda.is_initialized()
raise KeyboardInterrupt
