"""What this process remembers of a run's earlier stages, so that a stage in a loop costs and says little."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from lightning_memprof._core.identity import Identity
from lightning_memprof._vocabulary import StageKind

# So many stages of a kind are always recorded in full, and after them the 4th, the 8th, the 16th and so on.
_ALWAYS_FULL = 3
# A stage that has lasted this long can afford all of it.
BRIEF_S = 1.0
# A peak is news if it passes the highest that was printed by this share, and by this many bytes.
_NEWS_SHARE, _NEWS_BYTES = 0.1, 1 << 20


@dataclass
class _Kind:
    begun: int = 0
    # The highest that a summary has printed. None until there has been one.
    peak: int | None = None
    problems: set[str] = field(default_factory=set)


@dataclass
class _Run:
    next_segment: int | None = None
    kinds: dict[StageKind, _Kind] = field(default_factory=lambda: defaultdict(_Kind))


@functools.lru_cache(maxsize=16)
def _run(folder: str, rank: int) -> _Run:
    return _Run()


class Repeat:
    """One stage's place among those of its kind."""

    def __init__(self, identity: Identity, *, is_remote: bool) -> None:
        self._run = _run(identity.run_folder, identity.global_rank)
        self._kind = self._run.kinds[identity.stage]
        self._kind.begun += 1
        self._started = time.monotonic()
        self._is_remote = is_remote
        self.is_routine = self._kind.begun > _ALWAYS_FULL and self._kind.begun.bit_count() > 1

    def is_brief(self) -> bool:
        """Whether the stage may end without the costs that do not depend on its length."""
        return self.is_routine and time.monotonic() - self._started < BRIEF_S

    def needs_sealing(self) -> bool:
        """Only sealed files leave the spool of a remote folder."""
        return self._is_remote or not self.is_brief()

    @property
    def first_free_segment(self) -> int | None:
        """No lower number is free. None if only a listing can tell: a spool keeps just the last stage."""
        return None if self._is_remote else self._run.next_segment

    def took_segment(self, number: int) -> None:
        self._run.next_segment = number + 1

    def is_news(self, peak: int | None, problems: Collection[str]) -> bool:
        """Whether a summary says more than those before it. If so, it counts as printed."""
        kind, peak = self._kind, peak or 0
        is_higher = kind.peak is None or peak - kind.peak > max(kind.peak * _NEWS_SHARE, _NEWS_BYTES)
        if not is_higher and kind.problems.issuperset(problems):
            return False
        kind.peak = max(kind.peak or 0, peak)
        kind.problems.update(problems)
        return True
