"""Tells a plain loop's evaluation from its training, by the batches that it takes from data loaders.

Nothing announces evaluation, and a loop that leaks there has often forgotten `no_grad`, `eval` or both. What
is certain is that a training batch is followed by backward. So each fetch is judged by what became of earlier
ones from the same lines in the same mode.
"""

from __future__ import annotations

from types import FrameType
from typing import NamedTuple

# Enough to get from a progress bar's or a prefetcher's generator to the loop's own line.
_FRAMES = 4
# Only code that is generated without end has more kinds of fetch. The later ones count as training.
_MAX_KNOWN = 1024


class Fetch(NamedTuple):
    # The id of the code and the line, for the innermost frames.
    place: tuple[tuple[int, int], ...]
    # Gradients are off, or no model is in training mode.
    in_evaluation_mode: bool


def place_of(frame: FrameType | None) -> tuple[tuple[int, int], ...]:
    lines: list[tuple[int, int]] = []
    while frame is not None and len(lines) < _FRAMES:
        lines.append((id(frame.f_code), frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)


class Fetches:
    def __init__(self) -> None:
        self._evaluates: dict[Fetch, bool] = {}
        # Those since the job last trained, which are not known to evaluate.
        self._waiting: set[Fetch] = set()
        # One of those, if it is the latest and its loader had no batch left.
        self._exhausted: Fetch | None = None
        # Whether the job last trained in training mode. Otherwise a fetch's mode says nothing.
        self._trusts_the_mode = False

    def trains(self, fetch: Fetch) -> bool:
        """Whether a batch like this one has been trained on."""
        return self._evaluates.get(fetch) is False or len(self._evaluates) >= _MAX_KNOWN

    def begins_evaluation(self, fetch: Fetch, *, has_trained: bool, has_run_a_model: bool) -> bool:
        """`has_run_a_model` since the job last trained."""
        if self._exhausted is not None:
            self._waiting.discard(self._exhausted)
            self._exhausted = None
        if self.trains(fetch):
            return False
        is_repeated = has_run_a_model and fetch in self._waiting
        is_announced = fetch.in_evaluation_mode and self._trusts_the_mode
        if has_trained and (fetch in self._evaluates or is_announced or is_repeated):
            self._evaluates[fetch] = True
            self._waiting.discard(fetch)
            return True
        if len(self._waiting) < _MAX_KNOWN:
            self._waiting.add(fetch)
        return False

    def exhausted(self, fetch: Fetch) -> None:
        """The loader had no batch left. A backward can still be for all of its batches, if it comes next."""
        self._exhausted = fetch
        if fetch.in_evaluation_mode:
            self._waiting.discard(fetch)

    def trained(self, mistaken: Fetch | None, *, in_evaluation_mode: bool) -> None:
        """The job trains. It does so on the batch of `mistaken`, if that was taken for evaluation."""
        self._trusts_the_mode = not in_evaluation_mode
        if mistaken is not None:
            self._waiting.add(mistaken)
        if self._waiting:
            self._evaluates.update(dict.fromkeys(self._waiting, False))
            self._waiting.clear()

    def doubt_the_mode(self) -> None:
        """A new model may be about to train, beside known ones that are left in evaluation mode."""
        self._trusts_the_mode = False
