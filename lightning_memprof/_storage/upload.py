"""Copies a rank's files to a remote log folder while they are being written.

The recorder writes to a local spool, and only this module's thread talks to the store, so a store
that hangs holds up nothing else. An object store cannot append. So a journal goes up in pieces,
which the reader joins, and which are deleted once the part's Parquet files are there.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from lightning_memprof._storage import urls

# Each upload is a request that is paid for, so the pause grows with the stage's age.
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S, _PAUSE_PER_AGE = 1.0, 10.0, 1 / 60
# How long the store may fail or be silent before that is worth a warning.
_PATIENCE_S = 10.0
# How long the job is made to wait: at a stage's end, and after an exception or a warning.
_CLOSE_WAIT_S, _SHORT_WAIT_S = 30.0, 2.0
_CLOSING_TRIES = 3
# This many pieces of one level are replaced by one of the next, so a journal never has many.
_PIECES_PER_LEVEL = 16
_BLOCK_BYTES = 8 << 20

_JOURNAL = re.compile(r"journal-(\d+-\d+)\.log")
_SEALED = re.compile(r"\w+-(\d+-\d+)\.parquet")


class Spool:
    """A rank's local folder. Its name follows from the run, so a later stage finds it from any process."""

    def __init__(self, url: str, run_id: str, rank: int) -> None:
        self.run_folder = Path(tempfile.gettempdir(), f"lightning-memprof-{run_id}")
        self.run_folder.mkdir(mode=0o700, exist_ok=True)
        if hasattr(os, "geteuid") and self.run_folder.lstat().st_uid != os.geteuid():
            raise PermissionError(f"{self.run_folder} belongs to another user")
        self.folder = self.run_folder / f"rank={rank}"
        self.folder.mkdir(exist_ok=True)
        self.run_id = run_id
        # Each stage of a forked job gets a new `version_N` folder, and the run stays in its first.
        destination = self.folder / "destination"
        if not destination.exists():
            destination.write_bytes(os.fsencode(url))
        self.url = os.fsdecode(destination.read_bytes())


class _Piece(NamedTuple):
    name: str
    start: int
    end: int
    level: int


@dataclass
class _Journal:
    # Held open, so that its end can still be read once sealing has deleted it.
    file: BinaryIO
    pieces: list[_Piece] = field(default_factory=list)


class _Mirror:
    """What has been uploaded. A call that fails can be repeated."""

    def __init__(self, spool: Spool) -> None:
        from fsspec.core import url_to_fs  # type: ignore[import-untyped]

        self._local = spool.folder
        # Some file systems hold one connection, which must not be the job's or a broken one.
        self._connect = lambda: url_to_fs(spool.url, skip_instance_cache=True)
        self._below = f"memprof/{spool.run_id}/{spool.folder.name}"
        self._store: Any = None
        self._remote = ""
        self._journals: dict[str, _Journal] = {}
        self.sealed: set[str] = set()
        self.last_answer = time.monotonic()

    def update(self) -> None:
        try:
            if self._store is None:
                self._store, root = self._connect()
                self._remote = f"{root.rstrip('/')}/{self._below}"
                # Only some stores have folders, and in the others this may not be allowed.
                with contextlib.suppress(Exception):
                    self._store.makedirs(self._remote, exist_ok=True)
            self._send_new()
        except Exception:
            self._store = None
            raise
        self.last_answer = time.monotonic()

    def _send_new(self) -> None:
        names = sorted(file.name for file in self._local.iterdir())
        unsealed = {match[1] for name in names if (match := _JOURNAL.fullmatch(name))}
        for part in unsealed - self._journals.keys():
            with contextlib.suppress(FileNotFoundError):
                self._journals[part] = _Journal((self._local / f"journal-{part}.log").open("rb", buffering=0))
        # A journal's end goes before its Parquet files, which would otherwise be ahead of it.
        for part, journal in self._journals.items():
            self._send_piece(part, journal)
        for name in names:
            match = _SEALED.fullmatch(name)
            if match and match[1] not in unsealed and name not in self.sealed:
                with (self._local / name).open("rb") as file:
                    self._send(name, file, 0, os.fstat(file.fileno()).st_size)
                self.sealed.add(name)
        for part in self._journals.keys() - unsealed:
            journal = self._journals.pop(part)
            journal.file.close()
            self._delete(journal.pieces)

    def _send_piece(self, part: str, journal: _Journal) -> None:
        pieces, end = journal.pieces, os.fstat(journal.file.fileno()).st_size
        start, level, kept = pieces[-1].end if pieces else 0, 0, len(pieces)
        if end == start:
            return
        while (first := kept - _PIECES_PER_LEVEL + 1) >= 0 and pieces[first].level == level:
            start, level, kept = pieces[first].start, level + 1, first
        piece = _Piece(f"journal-{part}-{start}-{end}.log", start, end, level)
        self._send(piece.name, journal.file, start, end)
        journal.pieces = [*pieces[:kept], piece]
        self._delete(pieces[kept:])

    def _send(self, name: str, file: BinaryIO, start: int, end: int) -> None:
        file.seek(start)
        with self._store.open(f"{self._remote}/{name}", "wb") as remote:
            for offset in range(start, end, _BLOCK_BYTES):
                remote.write(file.read(min(_BLOCK_BYTES, end - offset)))
                # A first block may only have been buffered.
                if offset > start:
                    self.last_answer = time.monotonic()
        self.last_answer = time.monotonic()

    def _delete(self, pieces: list[_Piece]) -> None:
        """A job may be allowed to write and not to delete. The reader does not mind what is left."""
        for piece in pieces:
            with contextlib.suppress(Exception):
                self._store.rm_file(f"{self._remote}/{piece.name}")
            self.last_answer = time.monotonic()

    def close(self) -> None:
        for journal in self._journals.values():
            journal.file.close()


class Uploader:
    def __init__(self, spool: Spool) -> None:
        import fsspec  # type: ignore[import-untyped]

        self._spool = spool
        self.url = urls.shown(f"{spool.url.rstrip('/')}/memprof/{spool.run_id}")
        # On this thread, since a loader's worker that is forked during an import inherits its lock.
        for protocol in re.findall(r"(?:^|::)([\w+-]+)(?=://|::)", spool.url):
            with contextlib.suppress(Exception):
                fsspec.get_filesystem_class(protocol)
        self._mirror = _Mirror(spool)
        self._error: str | None = None
        self._warned = self._closing = self._gave_up = self._complete = False
        self._wake = threading.Event()
        self._waiting: list[threading.Event] = []
        self._thread = threading.Thread(target=self._run, name="memprof-upload", daemon=True)
        self._thread.start()

    def take_warnings(self) -> list[str]:
        if self._warned or not (self._gave_up or self._is_overdue()):
            return []
        self._warned = True
        reason = self._error or "the store is too slow, or does not answer"
        return [f"it cannot upload to {self.url} ({reason}). The recording is in {self._spool.run_folder}"]

    def catch_up(self) -> None:
        """Uploads now, and waits a little for that, because the process may be about to die."""
        if not self._is_overdue():
            self._waiting.append(done := threading.Event())
            self._wake.set()
            done.wait(_SHORT_WAIT_S)

    def close(self) -> bool:
        """Returns whether everything has been uploaded, in which case the spool is emptied."""
        self._closing = True
        self._wake.set()
        deadline = time.monotonic() + _CLOSE_WAIT_S
        self._thread.join(_SHORT_WAIT_S)
        while self._thread.is_alive() and not self._is_overdue() and time.monotonic() < deadline:
            self._thread.join(0.1)
        self._gave_up = not self._complete
        if self._gave_up:
            return False
        # The recorder numbers a stage by the files that it finds, so the last leaves its smallest.
        markers = (name for name in self._mirror.sealed if name.startswith("segments-"))
        last = max(markers, key=lambda name: int(name.split("-")[1]), default=None)
        for name in self._mirror.sealed - {last}:
            with contextlib.suppress(OSError):
                (self._spool.folder / name).unlink()
        return True

    def _is_overdue(self) -> bool:
        return not self._complete and time.monotonic() - self._mirror.last_answer > _PATIENCE_S

    def _run(self) -> None:
        started, tries = time.monotonic(), 0
        while tries < _CLOSING_TRIES and not self._complete:
            self._wake.clear()
            closing, waiting = self._closing, [self._waiting.pop() for _ in range(len(self._waiting))]
            try:
                self._mirror.update()
                self._error, self._complete = None, closing
            except Exception as error:
                self._error = urls.describe(error)
            for done in waiting:
                done.set()
            tries += closing
            pause = (time.monotonic() - started) * _PAUSE_PER_AGE
            pause = min(max(pause, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
            if self._error is None:
                # A pause of our own is not the store's silence.
                self._mirror.last_answer = time.monotonic() + pause
            if not self._complete:
                self._wake.wait(_SHORTEST_PAUSE_S / 4 if closing else pause)
            self._mirror.last_answer = min(self._mirror.last_answer, time.monotonic())
        self._mirror.close()
