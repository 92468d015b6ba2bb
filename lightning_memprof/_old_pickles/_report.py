"""Where pickles from the first release look for findings."""

from lightning_memprof import Finding, StackLine

__all__ = ["Finding", "StackLine"]
