"""Makes steps and phases of a plain loop's module calls, its backward and its optimizers' steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from lightning_memprof import _native
from lightning_memprof._holders import Root
from lightning_memprof._inquiry import Settings
from lightning_memprof._recording import Position, Recording
from lightning_memprof._script.models import Models

# A loop that makes a new optimizer in each step must not search all objects each time.
_MAX_SEARCHES = 32
_NO_STEPS = (
    "The script made no step, so growth was not followed. In a loop with no backward, call step() on what "
    "record() gives. If it trains in spawned workers, call record() inside them"
)


class Loop:
    def __init__(
        self,
        recording: Recording,
        models: Models,
        optimizers: weakref.WeakSet[Any],
        tell: Callable[[str], None],
    ) -> None:
        self._recording = recording
        self._models = models
        self._optimizers = optimizers
        self._tell = tell
        self._searches = 0
        self._saw_backward = False
        # With several optimizers, the steps go by the first, for as long as it is used.
        self._clock: Callable[[], Any] = lambda: None
        self._backward_ends_steps = False
        self._has_just_ended = False
        self._since_the_clock: set[int] = set()
        self.steps = 0
        self._by_hand = False
        self._calls_modules = False
        self._awaiting = False
        # The phases that `with` statements will return to, while no other boundary has passed.
        self._interrupted: dict[object, str] = {}
        recording.inquiry.roots = lambda: [Root("optimizers", list(optimizers), "model")]
        recording.inquiry.describe(Settings())
        self._await_forward(True)

    def close(self) -> None:
        if self._searches == 0:
            self._search()
        if self.steps > 0:
            # What follows the last step's end is the rest of its turn of the loop.
            self._recording.finish_batch(counted=False)
        self._recording.inquiry.loop_end()
        self._recording.take_last_sample()

    def no_steps(self) -> None:
        self._recording.note("script", _NO_STEPS)

    def backward_start(self) -> None:
        self._enter("backward")
        if not self._saw_backward:
            self._saw_backward = True
            self._backward_ends_steps = not _native.instances_of(torch.optim.Optimizer)
            self._recording.inquiry.describe(Settings())
            self._search()

    def backward_end(self) -> None:
        self._recording.owners.tag_gradients()
        if self._backward_ends_steps and not self._by_hand:
            self._tell("batch_end")
        else:
            self._await_forward(True)

    def optimizer_in_backward(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)
        self._backward_ends_steps = True

    def optimizer_start(self) -> None:
        self._enter("optimizer")

    def optimizer_end(self) -> None:
        """A closure begins, or the optimizer's step has ended."""
        self._enter("forward")

    def optimizer_used(self, optimizer: Any) -> None:
        self._backward_ends_steps = False
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._search()

    def optimizer_stepped(self, optimizer: Any) -> None:
        if self._by_hand:
            self._enter("between")
            self._await_forward(True)
        elif self._clock() in (None, optimizer) or id(optimizer) in self._since_the_clock:
            self._clock = weakref.ref(optimizer)
            self._since_the_clock.clear()
            self._tell("batch_end")
        else:
            self._since_the_clock.add(id(optimizer))
            self._enter("forward")

    def step_by_hand(self) -> None:
        # The first call is for the step that the optimizer has just ended, if it has.
        ended = not self._by_hand and (self._has_just_ended or self.steps == 1)
        self._by_hand = True
        if not ended:
            if self._searches == 0:
                self._search()
            self._tell("batch_end")

    def batch_end(self) -> None:
        self._await_forward(False)
        self._interrupted.clear()
        self.steps += 1
        self._has_just_ended = True
        self._recording.finish_batch()
        self._recording.move(Position(self.steps), "data" if self._calls_modules else "forward")
        self._await_forward(self._calls_modules)

    def phase_start(self, name: str, ticket: object) -> None:
        self._await_forward(False)
        self._has_just_ended = False
        self._interrupted[ticket] = self._recording.phase
        self._recording.enter(name)

    def phase_end(self, ticket: object) -> None:
        if ticket in self._interrupted:
            self._recording.enter(self._interrupted.pop(ticket))
            self._await_forward(not self._interrupted)

    def _enter(self, phase: str) -> None:
        self._await_forward(False)
        self._interrupted.clear()
        self._has_just_ended &= phase != "backward"
        self._recording.enter(phase)

    def _await_forward(self, awaits: bool) -> None:
        """The recorder opens `forward` itself, and this is where we hear that it has."""
        if self._recording.await_forward(awaits) != self._awaiting:
            self._calls_modules, self._recording.phase = True, "forward"
        self._awaiting = awaits

    def _search(self) -> None:
        self._searches += 1
        if self._searches <= _MAX_SEARCHES:
            self._models.find()
            self._recording.owners.refresh()
