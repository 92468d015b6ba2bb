"""Where pickles from the first release look for a Trainer's run."""

from lightning_memprof._drivers.lightning.run import Run

__all__ = ["Run"]
