"""Makes one class a Callback, or a Profiler, of whichever Lightning packages are loaded.

`lightning.pytorch` and `pytorch_lightning` have separate base classes. Importing the one that the
user did not would reset their log level, so bases are added late, and only from loaded packages.
"""

import sys
from abc import ABCMeta, abstractmethod
from typing import TYPE_CHECKING

from lightning_memprof._internals.lightning import NAMESPACES


class _Root:
    """Python refuses to change the bases of a class that inherits straight from `object`."""


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _CallbackBase
    from lightning.pytorch.profilers import Profiler as _ProfilerBase

    from lightning_memprof._options import Options
else:
    _CallbackBase = _ProfilerBase = _Root


class Callback(_CallbackBase):
    """The base of all our callbacks."""


class RecordingCallback(Callback):
    """The driver knows `MemProfCallback` by this class, since the callback imports the driver."""


class Profiler(_ProfilerBase, metaclass=ABCMeta):
    """The driver knows `MemLabProfiler` by this class."""

    @abstractmethod
    def _combined_with(self, theirs: "Options") -> "Options":
        """The options of the one recording, given those of the Trainer's callback."""


def is_checkpoint(callback: object) -> bool:
    loaded = (getattr(sys.modules.get(f"{name}.callbacks"), "Checkpoint", None) for name in NAMESPACES)
    return isinstance(callback, tuple(filter(None, loaded)))


def bind() -> None:
    for namespace in NAMESPACES:
        for ours, module in ((Callback, namespace), (Profiler, f"{namespace}.profilers")):
            theirs = getattr(sys.modules.get(module), ours.__name__, None)
            if theirs is not None and theirs not in ours.__mro__:
                ours.__bases__ += (theirs,)
