"""Tells the recorder which source the code that torch.compile generated came from."""

from __future__ import annotations

from lightning_memprof import _native
from lightning_memprof._internals import compiler


def find_sources(recorder: _native.Recorder) -> None:
    """Each site is asked about once, so this costs nothing once the steps repeat."""
    if not compiler.is_loaded():
        return
    for site, frames in recorder.take_compiled():
        sources = (compiler.source_of(file, line) for file, line in frames)
        if source := next(filter(None, sources), None):
            valid = [(file.encode(errors="replace").decode(), line, name) for file, line, name in source]
            recorder.set_source(site, valid)
