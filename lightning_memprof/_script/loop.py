"""Makes phases of a plain loop's module calls, backward and optimizers, and ends steps when `Clock` says."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from lightning_memprof._holders import Root
from lightning_memprof._inquiry import Settings
from lightning_memprof._recording import Position, Recording
from lightning_memprof._script.clock import Clock
from lightning_memprof._script.models import Models

# A loop that makes a new optimizer in each step must not search all objects each time.
_MAX_SEARCHES = 32
_MAX_EARLY_SEARCHES = 4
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
        self._early_searches = 0
        self._saw_backward = False
        self.clock = Clock()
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
        if self.clock.steps > 0:
            # What follows the last step's end is the rest of its turn of the loop.
            self._recording.finish_batch(counted=False)
        self._recording.inquiry.loop_end()
        self._recording.take_last_sample()

    def no_steps(self) -> None:
        self._recording.note("script", _NO_STEPS)

    def backward_start(self) -> None:
        self.clock.work_began()
        self._enter("backward")
        if not self._saw_backward:
            self._saw_backward = True
            self.clock.first_backward()
            self._recording.inquiry.describe(Settings())
            self._search()

    def backward_end(self) -> None:
        self._recording.owners.tag_gradients()
        if self.clock.ends_at_backward():
            self._tell("batch_end")
        else:
            self._await_forward(True)

    def optimizer_made(self) -> None:
        """Its model exists by now, and step 0's forward only has the modules that are named before it."""
        if not self._saw_backward and self._early_searches < _MAX_EARLY_SEARCHES:
            self._early_searches += 1
            self._models.find()
            # Not their tensors yet: a tag stays, and a later model would change their paths.
            self._recording.owners.name_modules()

    def optimizer_in_backward(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)
        self.clock.optimizer_used(in_backward=True)

    def optimizer_start(self) -> None:
        self._enter("optimizer")

    def optimizer_end(self) -> None:
        """A closure begins, or the optimizer's step has ended."""
        self._enter("forward")

    def optimizer_used(self, optimizer: Any) -> None:
        self.clock.optimizer_used(in_backward=False)
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._search()

    def optimizer_stepped(self, optimizer: Any) -> None:
        if self.clock.ends_at_optimizer(optimizer):
            self._tell("batch_end")
        elif self.clock.by_hand:
            self._enter("between")
            self._await_forward(True)
        else:
            self._enter("forward")

    def step_by_hand(self) -> None:
        if self.clock.ends_by_hand():
            if self._searches == 0:
                self._search()
            self._tell("batch_end")

    def batch_end(self) -> None:
        self._await_forward(False)
        self._interrupted.clear()
        self.clock.step_ended()
        self._recording.finish_batch()
        self._recording.move(Position(self.clock.steps), "data" if self._calls_modules else "forward")
        self._await_forward(self._calls_modules)

    def phase_start(self, name: str, ticket: object) -> None:
        self._await_forward(False)
        self.clock.work_began()
        self._interrupted[ticket] = self._recording.phase
        self._recording.enter(name)

    def phase_end(self, ticket: object) -> None:
        if ticket in self._interrupted:
            self._recording.enter(self._interrupted.pop(ticket))
            self._await_forward(not self._interrupted)

    def _enter(self, phase: str) -> None:
        self._await_forward(False)
        self._interrupted.clear()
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
