"""The callback for Hugging Face's Trainer. Importing this needs the `transformers` package."""

from lightning_memprof._drivers.transformers.callback import MemProfCallback

__all__ = ["MemProfCallback"]
