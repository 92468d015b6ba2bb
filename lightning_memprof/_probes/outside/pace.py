"""Decides when growth is worth a closer look, and foresees when it will come."""

from __future__ import annotations

# A reading moves by less than this as Python's pools and the C library's heap come and go.
_NOISE_BYTES = 256 << 10
# A jump is of a kind with the largest so far if it is this much of that.
_LIKE_THE_LARGEST = 0.25
_MAX_PERIODS = 8


class Climb:
    """A figure's series of new highs. It starts afresh when half of it has been given back."""

    def __init__(self) -> None:
        self._base = self._high = self._largest = 0

    def rises_to(self, value: int) -> bool:
        if value > self._high + _NOISE_BYTES:
            self._high, self._largest = value, max(self._largest, value - self._high)
            return True
        if value * 2 < self._base + self._high - _NOISE_BYTES:
            self._base, self._high, self._largest = value, value, 0
        return False

    @property
    def steady_bytes(self) -> int:
        """Without its largest jump, which may be a library that is used for the first time."""
        return self._high - self._base - self._largest


class Rhythm:
    """Foresees the stretch between two ticks in which memory will grow, so that only that one is traced."""

    def __init__(self) -> None:
        self._ticks = 0
        self._high: int | None = None
        self._largest = 0
        # The last tick that followed a jump and the last that ended an epoch, and the gaps between such.
        self._jump: int | None = None
        self._boundary = 0
        self._jump_gaps: list[int] = []
        self._boundary_gaps: list[int] = []

    def tick(self, ticks: int, *, is_boundary: bool) -> None:
        """So many have passed since the last call."""
        self._ticks += ticks
        if is_boundary:
            _remember(self._boundary_gaps, self._ticks - self._boundary)
            self._boundary = self._ticks

    def see(self, value: int) -> None:
        jump = 0 if self._high is None else value - self._high
        self._high = value if self._high is None else max(self._high, value)
        self._largest = max(self._largest, jump)
        if jump > _NOISE_BYTES and jump >= self._largest * _LIKE_THE_LARGEST:
            if self._jump is not None:
                _remember(self._jump_gaps, self._ticks - self._jump)
            self._jump = self._ticks

    def expects_growth(self) -> bool:
        """Before the next tick. What runs once an epoch does so just before its end or just after."""
        following = self._ticks + 1
        is_near_an_end = self._ticks == self._boundary or following - self._boundary in self._boundary_gaps
        return is_near_an_end or (self._jump is not None and following - self._jump in self._jump_gaps)


def _remember(gaps: list[int], gap: int) -> None:
    if gap not in gaps:
        gaps[:] = [*gaps, gap][-_MAX_PERIODS:]
