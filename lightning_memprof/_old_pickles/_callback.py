"""Where pickles from the first release look for the callback."""

from lightning_memprof import MemProfCallback

__all__ = ["MemProfCallback"]
