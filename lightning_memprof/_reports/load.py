"""`load()`: a recording's report in Python. It needs neither torch nor Lightning, nor pyarrow."""

from __future__ import annotations

import html
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from lightning_memprof import _native
from lightning_memprof._reports.plan import Plan
from lightning_memprof._storage.download import local_folder
from lightning_memprof._text import printable

# The frame has no origin, so the page can reach neither the notebook nor its server.
_FRAME = (
    '<iframe title="lightning-memprof report" sandbox="allow-scripts" srcdoc="{}" '
    'style="width: 100%; height: 720px; border: 1px solid #8884; resize: vertical"></iframe>'
)


@dataclass(frozen=True)
class StackLine:
    """One of the lines in a stack."""

    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Finding:
    """One cause, on all the ranks that have it. `lightning-memprof explain CODE` describes each code."""

    code: str
    severity: Literal["info", "warning", "error"]
    ranks: tuple[int, ...]
    device: str | None
    bytes: int | None
    holder: str | None
    message: str
    fix: str
    stack: tuple[StackLine, ...]
    """Where the memory was allocated, innermost line first."""
    figures: Mapping[str, int] = field(hash=False)
    kind: str | None
    cause: str | None
    """The code of the finding that this one is a symptom of. A symptom's severity is `info`."""
    own_line: StackLine | None = None
    """The innermost line of `stack` that is in your own code."""
    changes: tuple[str, ...] = ()
    """What `fix` advises first, as `Report.plan()` takes it."""
    saves_bytes: int | None = None
    """How far `changes` lower the peak."""
    stage: str | None = None
    """The stage whose figures these are. None for a finding on the whole run."""
    segment: int | None = None
    """The number of that stage, from 0."""

    def __str__(self) -> str:
        symptom = f", a symptom of {self.cause}" if self.cause else ""
        stack = [f"at {line.file}:{line.line} in {line.function}" for line in self.stack]
        lines = [f"{self.severity}: {self.code}{symptom}", self.message, *stack, f"Fix: {self.fix}"]
        return "\n  ".join(map(printable, lines))


class Table:
    """One table of the recording, for all ranks. pandas, Polars, DuckDB and pyarrow take it as it is."""

    def __init__(self, name: str, batches: _native.Batches) -> None:
        self._name = name
        self._batches = batches

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object:
        """The Arrow PyCapsule interface, under which a requested schema may be ignored."""
        return self._batches.stream()

    def __len__(self) -> int:
        return self._batches.rows

    def __repr__(self) -> str:
        return f"<Table {self._name}: {len(self):,} rows of {', '.join(self._batches.columns)}>"


class _Tables(Mapping[str, Table]):
    def __init__(self, merged: _native.Merged) -> None:
        self._merged = merged
        self._names = merged.table_names()

    def __getitem__(self, name: str) -> Table:
        if name not in self:
            raise KeyError(f"{name!r} is not one of the tables: {', '.join(self)}")
        batches = self._merged.table(name)
        _warn(batches.warnings)
        return Table(name, batches)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<tables: {', '.join(self)}>"


class Report:
    """The report on one run, as `load()` returns it. It prints as text, and a notebook shows its page."""

    def __init__(self, merged: _native.Merged) -> None:
        self._merged = merged
        self.run_id: str = merged.run_id
        self.findings: tuple[Finding, ...] = tuple(map(_finding, json.loads(merged.findings())))
        """Worst first."""
        self.tables: Mapping[str, Table] = _Tables(merged)
        """Each is read from the files when it is looked up."""

    def to_dict(self) -> dict[str, Any]:
        """What `merge --format json` prints."""
        report: dict[str, Any] = json.loads(self._merged.json())
        return report

    def plan(
        self, *changes: str, fit: int | str | None = None, rank: int | None = None, stage: int | None = None
    ) -> Plan:
        """What the job would need after `changes`, or with none, after each change that helps.

        Args:
            changes: Such as `"batch=8"` and `"checkpoint=net.layers.*"`. They are made together.
            fit: Bytes, or a size such as `"24GiB"`. `chosen` then has the cheapest changes that fit.
            rank: The default is the first that ran out of memory, or else the heaviest.
            stage: Which call of fit, validate, test or predict, from 1. The default has the peak.

        Raises:
            ValueError: A change is malformed or cannot be made, or the recording has no traces.
        """
        size = fit if fit is None or isinstance(fit, str) else f"{fit} B"
        return Plan(*self._merged.plan(changes, size, rank, stage))

    def to_html(self) -> str:
        """The page that `merge --format html` writes."""
        page, problems = self._merged.html()
        _warn(problems)
        return page

    def __repr__(self) -> str:
        return self._merged.text().rstrip()

    def _repr_html_(self) -> str:
        return _FRAME.format(html.escape(self.to_html()))


def load(path: str | os.PathLike[str], run: str | None = None) -> Report:
    """Merges the ranks of a recorded run.

    Args:
        path: A log folder, or any folder above or inside one. It may be a URL that fsspec opens.
        run: The run's id, or the start of it. The default is the newest, preferring one with a fit.

    Raises:
        OSError: The folder cannot be searched, or holds no recording.
        ValueError: `run` does not name one run, or nothing of the run can be read.
    """
    # Tables are read later, perhaps from another working directory.
    merged = _native.Merged(Path(local_folder(os.fsdecode(path))).expanduser().absolute(), run)
    _warn(merged.warnings)
    return Report(merged)


def _finding(row: dict[str, Any]) -> Finding:
    row |= {"ranks": tuple(row["ranks"]), "changes": tuple(row["changes"])}
    row |= {"stack": tuple(StackLine(**line) for line in row["stack"])}
    row["own_line"] = row["own_line"] and StackLine(**row["own_line"])
    return Finding(**{known.name: row[known.name] for known in fields(Finding)})


def _warn(problems: Iterable[str]) -> None:
    if text := "\n".join(map(printable, problems)):
        warnings.warn(text, stacklevel=3)
