"""Where pickles from the first release look for the profiler."""

from lightning_memprof import MemLabProfiler

__all__ = ["MemLabProfiler"]
