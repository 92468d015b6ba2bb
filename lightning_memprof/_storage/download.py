"""Copies the recordings in a remote log folder or an archive, since the report reads local files."""

from __future__ import annotations

import atexit
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from lightning_memprof._storage import archives, urls

_OURS = re.compile(r"(^|/)rank=\d+/(\w+-\d+-\d+\.parquet|journal-\d+-\d+(-\d+-\d+)?\.log)$")
# A running job replaces pieces of its journal, so one can vanish after it has been listed.
_TRIES = 5


def local_folder(location: str | os.PathLike[str]) -> str:
    """A local path as it is. For a URL or an archive, a copy of its recordings, which lasts until exit.

    Raises:
        OSError: The store cannot be read, or holds no recording there.
    """
    url = os.fsdecode(location)
    path = None if urls.is_remote(url) else os.path.expanduser(urls.local_path(url))  # noqa: PTH111
    if path is not None and not archives.is_archive(path):
        return path
    copy = tempfile.mkdtemp(prefix="lightning-memprof-copy-")
    atexit.register(_remove, copy, os.getpid())
    if path is not None:
        if not archives.unpack(path, lambda name: _place(name, Path(copy))):
            raise FileNotFoundError(f"no recording in {path}. It has no file under a folder named rank=<n>.")
        return copy
    try:
        from fsspec.core import url_to_fs  # type: ignore[import-untyped]

        store, root = url_to_fs(url, skip_instance_cache=True)
        found = _fetch(store, root.rstrip("/") or root, Path(copy))
    except Exception as error:
        raise OSError(f"cannot read {urls.shown(url)}: {urls.describe(error)}") from error
    if not found:
        raise FileNotFoundError(
            f"no recording under {urls.shown(url)}, or it cannot be listed. Give the Trainer's log "
            "folder, which holds memprof/<run id>/rank=<n>/."
        )
    return copy


def _remove(copy: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(copy, ignore_errors=True)


def _fetch(store: Any, root: str, copy: Path) -> bool:
    files, tries = _list(store, root, copy), 1
    while files:
        for local in files.values():
            local.parent.mkdir(parents=True, exist_ok=True)
        try:
            store.get(list(files), [str(local) for local in files.values()])
            return True
        except Exception:
            before, files = files, _list(store, root, copy)
            if tries == _TRIES or before.keys() <= files.keys():
                raise
            tries += 1
            for name in before.keys() - files.keys():
                before[name].unlink(missing_ok=True)
    return False


def _list(store: Any, root: str, copy: Path) -> dict[str, Path]:
    """Our files under `root`, without the checkpoints and logs beside them, and where each goes."""
    store.invalidate_cache()
    files = {}
    for name in store.find(root):
        path = unquote(name) if name.startswith(("http://", "https://")) else name
        if (local := _place(path, copy)) is not None:
            files[name] = local
    return files


def _place(name: str, copy: Path) -> Path | None:
    """Where a file goes if it is ours. Its name is not trusted to stay inside the copy."""
    parts = [part for part in re.split(r"[/\\:]", name) if part not in ("", ".", "..")]
    return copy.joinpath(*parts) if _OURS.search("/".join(parts)) else None
