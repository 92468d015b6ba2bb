"""Finds a folder again after it has been moved or renamed."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path


class MovableFolder:
    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None
        with suppress(OSError):
            self._descriptor = os.open(path, os.O_RDONLY)

    def release(self) -> str:
        """Returns where it is now, as far as the system says."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                if (
                    not Path(self._path).exists()
                    and (moved := Path(f"/proc/self/fd/{descriptor}").readlink()).exists()
                ):
                    self._path = str(moved)
            os.close(descriptor)
        return self._path
