"""Makes one class a Callback, or a Profiler, of whichever Lightning packages are loaded.

`lightning.pytorch` and `pytorch_lightning` have separate base classes. Importing the one that the
user did not would reset their log level, so bases are added late, and only from loaded packages.
"""

import sys
from abc import ABCMeta
from typing import TYPE_CHECKING

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")


class _Root:
    """Python refuses to change the bases of a class that inherits straight from `object`."""


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
    from lightning.pytorch.profilers import Profiler as Profiler
else:

    class Callback(_Root):
        pass

    class Profiler(_Root, metaclass=ABCMeta):
        pass


def bind() -> None:
    for namespace in NAMESPACES:
        for ours, module in ((Callback, namespace), (Profiler, f"{namespace}.profilers")):
            theirs = getattr(sys.modules.get(module), ours.__name__, None)
            if theirs is not None and theirs not in ours.__mro__:
                ours.__bases__ += (theirs,)


bind()
