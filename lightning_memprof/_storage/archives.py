"""Unpacks the recordings in a zip or tar file of a log folder, and nothing else of it."""

from __future__ import annotations

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz")
_MAX_ENTRIES = 500_000
_MAX_BYTES = 8 << 30

# A name, the size that is claimed for it, and how to read it.
_Entry = tuple[str, int, Callable[[], IO[bytes] | None]]


def is_archive(path: str) -> bool:
    return path.lower().endswith(ENDINGS) and Path(path).is_file()


def _entries(path: str) -> Iterator[_Entry]:
    """Links and devices cannot be read. Neither library reads more of an entry than its size."""
    if path.lower().endswith(".zip"):
        with zipfile.ZipFile(path) as zipped:
            for info in zipped.infolist():
                yield info.filename, info.file_size, lambda info=info: zipped.open(info)  # type: ignore[misc]
    else:
        with tarfile.open(path) as packed:
            for member in packed:
                read = lambda member=member: packed.extractfile(member) if member.isfile() else None  # noqa: E731
                yield member.name, member.size, read


def unpack(path: str, place: Callable[[str], Path | None]) -> bool:
    """`place` says where an entry of ours goes. Returns whether there were any.

    Raises:
        OSError: It is damaged or encrypted, or is past a limit.
    """
    total, found = 0, False
    try:
        for count, (name, size, read) in enumerate(_entries(path), 1):
            target = place(name)
            total += 0 if target is None else size
            if count > _MAX_ENTRIES or total > _MAX_BYTES:
                limits = f"over {_MAX_ENTRIES:,} files, or over {_MAX_BYTES >> 30} GiB of recordings"
                raise OSError(f"it has {limits}. Unpack it first")
            if target is not None and (source := read()) is not None:
                target.parent.mkdir(parents=True, exist_ok=True)
                with source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)
                found = True
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, tarfile.TarError, zlib.error) as error:
        raise OSError(f"cannot unpack {path}: {str(error).splitlines()[0].rstrip(':')}") from error
    return found
