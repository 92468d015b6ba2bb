"""A line profile's figures at one moment, as text, as HTML and as plain rows."""

from __future__ import annotations

import html
import sys
from collections import defaultdict
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from lightning_memprof._text import printable
from lightning_memprof.memlab import _targets
from lightning_memprof.memlab._columns import ALLOCATED_PEAK, DEFAULT_COLUMNS, HITS, NET, Column
from lightning_memprof.memlab._meter import Function
from lightning_memprof.memlab.utils import readable_size

_NOTHING = "No data collected"
_UNSEEN = "Lines that torch.compile has replaced are not seen" + (
    "" if hasattr(sys, "monitoring") else ", nor are threads that did not enable the profiler"
)
# Translucent, so that they suit a light notebook and a dark one.
_BAR, _NEGATIVE_BAR = "rgba(66,133,244,.35)", "rgba(52,168,83,.35)"


class _Cell(NamedTuple):
    """With no value it was not measured. If it is not exact, the truth is at least the value."""

    value: int | None
    exact: bool = True

    def text(self, column: Column) -> str:
        if self.value is None:
            return "-"
        sign = "+" if column.name == NET and self.value > 0 else "" if self.exact else ">="
        return sign + (readable_size(self.value) if column.is_bytes else str(self.value))


class _Row(NamedTuple):
    number: int
    code: str
    # None, and no cells, for a line that did not run.
    device: torch.device | None
    cells: list[_Cell]


class _Section:
    def __init__(self, function: Function, columns: tuple[Column, ...]) -> None:
        self.name, self.file, self.columns = function.name, function.code.co_filename, columns
        ran = defaultdict(list)
        for (number, device), line in list(function.lines.items()):
            if line.runs:
                ran[number].append(device)
        self.devices = sorted({device for devices in ran.values() for device in devices}, key=str)
        self._reasons = {
            (device, column): _targets.why_not_measured(device, column)
            for device in self.devices
            for column in columns
        }
        self.rows = []
        for number in sorted({*function.source, *ran}):
            code = function.source.get(number, "")
            self.rows += [
                _Row(number, code, device, [self._cell(function, number, device, each) for each in columns])
                for device in sorted(ran[number], key=str)
            ] or [_Row(number, code, None, [])]
        calls = f"{function.calls} call{'' if function.calls == 1 else 's'}"
        self.notes = [
            f"{calls}, measured on {' and '.join(map(str, self.devices))}.",
            *self._caveats(function),
        ]

    def _cell(self, function: Function, number: int, device: torch.device, column: Column) -> _Cell:
        line = function.lines[number, device]
        if self._reasons[device, column] is not None:
            return _Cell(None)
        if column.name == HITS:
            return _Cell(function.hits[number, device] or function.calls)
        return _Cell(line.net) if column.name == NET else _Cell(*line.worst(column.stat, column.measure))

    def _caveats(self, function: Function) -> list[str]:
        notes = []
        measured = any(cell.value is not None for row in self.rows for cell in row.cells)
        used = any(line.worst("allocated_bytes.all", "peak")[0] for line in list(function.lines.values()))
        if measured and not used and _targets.CPU not in self.devices:
            notes.append(
                'torch had nothing there. Set the target to "cuda" for the current GPU, or to "cpu".'
            )
        missing = defaultdict(list)
        for (_, column), reason in self._reasons.items():
            if reason is not None:
                missing[reason].append(column.name)
        notes += [f"No {' or '.join(dict.fromkeys(names))}: {why}." for why, names in missing.items()]
        for row in self.rows:
            for column, cell in zip(self.columns, row.cells, strict=False):
                if not cell.exact and row.device is not None:
                    notes.append(f">= is a lower bound: {_why_bounded(row.device, column)}.")
        return list(dict.fromkeys(notes))

    def headings(self) -> list[list[str]]:
        """For each column but the code, the parts of its name."""
        device = [["device"]] if len(self.devices) > 1 else []
        return [*(column.name.split(".") for column in self.columns), *device, ["line"]]

    def texts(self, row: _Row) -> list[str]:
        figures = [cell.text(column) for cell, column in zip(row.cells, self.columns, strict=False)]
        device = [str(row.device or "")] if len(self.devices) > 1 else []
        return [*(figures or [""] * len(self.columns)), *device, str(row.number)]

    def as_text(self) -> str:
        head = [list(parts) for parts in zip_longest(*self.headings(), fillvalue="")]
        grid = [*head, *map(self.texts, self.rows)]
        code = ["code", *[""] * (len(head) - 1), *(printable(row.code) for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines = [
            f"{' '.join(map(str.rjust, texts, widths))}  {source}".rstrip()
            for texts, source in zip(grid, code, strict=True)
        ]
        return "\n".join([f"## {printable(self.name)}", "", *lines, "", *self.notes, ""])

    def as_html(self) -> str:
        ran = [row.cells for row in self.rows if row.cells]
        longest = [max(abs(cell.value or 0) for cell in cells) for cells in zip(*ran, strict=True)]
        head = "".join(f"<th>{'<br>'.join(map(html.escape, parts))}</th>" for parts in self.headings())
        body = []
        for row in self.rows:
            bars = [_bar(cell.value or 0, most) for cell, most in zip(row.cells, longest, strict=False)]
            cells = "".join(
                f'<td style="text-align:right;{bar}">{html.escape(text)}</td>'
                for text, bar in zip_longest(self.texts(row), bars, fillvalue="")
            )
            code = html.escape(printable(row.code))
            style = "text-align:left;white-space:pre;font-family:monospace"
            body.append(
                f'<tr>{cells}<td style="{style}"><code style="background:none">{code}</code></td></tr>'
            )
        return (
            f"<h3><code>{html.escape(printable(self.name))}</code></h3>"
            f'<table><thead><tr>{head}<th style="text-align:left">code</th></tr></thead>'
            f"<tbody>{''.join(body)}</tbody></table><p>{'<br>'.join(map(html.escape, self.notes))}</p>"
        )


def _bar(value: int, longest: int) -> str:
    if not value:
        return ""
    share, colour = f"{100 * abs(value) / longest:.1f}%", _BAR if value > 0 else _NEGATIVE_BAR
    return f"background:linear-gradient(90deg,{colour} {share},transparent {share})"


def _why_bounded(device: torch.device, column: Column) -> str:
    if column.measure != "peak":
        return "the job reset torch's counters"
    if column.name not in (*DEFAULT_COLUMNS, ALLOCATED_PEAK):
        return f"for {column.name} to be exact, name it in the profiler's columns before the run"
    if (obstacle := _targets.tap_obstacle(device)) is not None:
        return f"{obstacle}. For exact peaks, name {ALLOCATED_PEAK} in the profiler's columns before the run"
    if column.stat == "active_bytes.all":
        return f"freed blocks may have been waiting for another stream, which {ALLOCATED_PEAK} leaves out"
    return "torch allocated on this GPU, and the tap saw nothing"


class LineTable:
    """What `LineProfiler.display` returns."""

    def __init__(
        self, functions: list[Function], columns: tuple[Column, ...], interruption: str | None
    ) -> None:
        sections = [_Section(function, columns) for function in functions]
        self._sections = [section for section in sections if section.devices]
        self._warnings = [] if interruption is None else [f"Calls may be missing: {printable(interruption)}."]
        if unseen := [printable(section.name) for section in sections if not section.devices]:
            self._warnings.append(f"No call of {' or '.join(unseen)} was seen. {_UNSEEN}.")

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Each line that ran, with its columns as integers. One that is not known exactly is None."""
        return [
            {"function": section.name, "file": section.file, "line": row.number, "code": row.code}
            | {"device": str(row.device)}
            | {
                column.name: cell.value if cell.exact else None
                for column, cell in zip(section.columns, row.cells, strict=True)
            }
            for section in self._sections
            for row in section.rows
            if row.device is not None
        ]

    def __repr__(self) -> str:
        sections = "\n\n".join(section.as_text() for section in self._sections) or f"{_NOTHING}\n"
        return sections + "".join(f"{warning}\n" for warning in self._warnings)

    def _repr_html_(self) -> str:
        sections = "\n".join(section.as_html() for section in self._sections) or f"<p>{_NOTHING}</p>"
        return sections + "".join(f"<p>{html.escape(warning)}</p>" for warning in self._warnings)
