"""What a report's `peak`, `check()` and `diff()` are."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_memprof._reports.notebook import framed


@dataclass(frozen=True)
class LineBytes:
    """Work that has no line has a `label` instead."""

    file: str | None
    line: int | None
    label: str | None
    bytes: int


@dataclass(frozen=True)
class Peak:
    """The most that tensors held on the heaviest rank's training device."""

    bytes: int | None
    """`torch.cuda.max_memory_allocated()`. None where torch's counters only give `at_least_bytes`."""
    at_least_bytes: int
    rank: int
    device: str
    stage: str | None
    step: int
    phase: str
    by_category: Mapping[str, int] = field(hash=False)
    by_line: tuple[LineBytes, ...]
    """The largest first."""


def peak_of(report: dict[str, Any]) -> Peak | None:
    trained = ((rank["rank"], device) for rank in report["ranks"] for device in rank["devices"][:1])
    measured = [(rank, device["device"], device["peak"]) for rank, device in trained if device["peak"]]
    if not measured:
        return None
    rank, device, peak = max(measured, key=lambda each: each[2]["at_least_bytes"])
    where = {key: peak[key] for key in ("bytes", "at_least_bytes", "stage", "step", "phase")}
    return Peak(
        rank=rank,
        device=device,
        by_category=peak["by_category"] or {},
        by_line=_lines(peak["by_line"]),
        **where,
    )


def _lines(rows: list[dict[str, Any]] | None) -> tuple[LineBytes, ...]:
    return tuple(LineBytes(row["file"], row["line"], row["label"], row["bytes"]) for row in rows or ())


@dataclass(frozen=True)
class Verdict:
    check: str
    passed: bool
    message: str
    lines: tuple[LineBytes, ...]
    """Those behind a failure."""


class _Printed:
    def __init__(self, encoded: str, text: str) -> None:
        self._encoded, self._text = encoded, text

    def to_dict(self) -> dict[str, Any]:
        """What the command prints with `--format json`."""
        content: dict[str, Any] = json.loads(self._encoded)
        return content

    def __repr__(self) -> str:
        return self._text.rstrip()


class Check(_Printed):
    """It is true if it passed, and prints as the command's text. So `assert result, result` says why not."""

    def __init__(self, encoded: str, text: str) -> None:
        super().__init__(encoded, text)
        content = self.to_dict()
        self.passed: bool = content["passed"]
        self.verdicts = tuple(
            Verdict(row["check"], row["passed"], row["message"], _lines(row["lines"]))
            for row in content["verdicts"]
        )

    def __bool__(self) -> bool:
        return self.passed


class Diff(_Printed):
    """It prints as the command's text, and a notebook shows its page."""

    def __init__(self, encoded: str, text: str, page: str) -> None:
        super().__init__(encoded, text)
        self._page = page
        self.change_bytes: int | None = self.to_dict()["change_bytes"]
        """The later peak less the earlier. None unless both are exact."""

    def to_html(self) -> str:
        return self._page

    def _repr_html_(self) -> str:
        return framed(self._page)
