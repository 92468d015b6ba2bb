"""Decides when a plain loop's step ends: at `step()` by hand, else at an optimizer's, else after backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any


class StepClock:
    def __init__(self) -> None:
        self.by_hand = False
        self._goes_by_backward = False
        # The optimizer whose step ends the loop's: the first, for as long as it is used.
        self._leader: Callable[[], Any] = lambda: None
        self._since_the_leader: set[int] = set()
        self._has_just_ended = False

    def first_backward(self, *, has_optimizer: bool) -> None:
        self._goes_by_backward = not has_optimizer

    def optimizer_used(self, *, in_backward: bool) -> None:
        self._goes_by_backward = in_backward

    def work_began(self) -> None:
        self._has_just_ended = False

    def step_ended(self) -> None:
        self._has_just_ended = True

    def ends_at_backward(self) -> bool:
        return self._goes_by_backward and not self.by_hand

    def ends_at_optimizer(self, optimizer: Any) -> bool:
        """Asked at each of its steps. If it steps twice and the leader does not, it becomes the leader."""
        if self.by_hand:
            return False
        if self._leader() in (None, optimizer) or id(optimizer) in self._since_the_leader:
            self._leader = weakref.ref(optimizer)
            self._since_the_leader.clear()
            return True
        self._since_the_leader.add(id(optimizer))
        return False

    def ends_by_hand(self, finished_steps: int) -> bool:
        """Asked at each `step()`. The first may be for a step that an optimizer has ended already."""
        ended = not self.by_hand and (self._has_just_ended or finished_steps == 1)
        self.by_hand = True
        return not ended
