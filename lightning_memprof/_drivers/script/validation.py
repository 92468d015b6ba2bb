"""Gives a plain loop's evaluation the phase `validation`, with a batch for each fetch from its loader."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

import torch

from lightning_memprof import _native
from lightning_memprof._core.steps import StepMachine
from lightning_memprof._drivers.script.fetches import Fetch, Fetches, place_of
from lightning_memprof._drivers.script.models import Models
from lightning_memprof._internals import torch as torch_internals


@dataclass
class _Pass:
    fetch: Fetch
    # The iterator whose fetches divide it into batches. Others may be zipped with that one.
    leader: weakref.ref[object]
    batches: int = 0
    # The size of the batch that is being worked on, which explains a larger output. None during its fetch.
    batch_bytes: int | None = None


class Validation:
    def __init__(self, steps: StepMachine, models: Models, open_step: Callable[[], None]) -> None:
        """`open_step` returns to the training step that follows."""
        self._steps = steps
        self._models = models
        self._open_step = open_step
        self._fetches = Fetches()
        self._pass: _Pass | None = None
        # The fetch that is under way.
        self._latest: Fetch | None = None

    def fetch_start(self, iterator: object, caller: FrameType) -> None:
        steps, phase = self._steps, self._steps.phase
        is_by_hand = phase == "validation" and self._pass is None
        in_evaluation_mode = is_by_hand or not torch.is_grad_enabled() or self._models.all_evaluate()
        self._latest = fetch = Fetch(place_of(caller), in_evaluation_mode)
        if self._pass is not None:
            leader = self._pass.leader()
            if leader is not iterator and self._fetches.trains(fetch):
                self.end()
            elif leader is iterator or leader is None:
                self._end_batch(self._pass)
                self._pass.leader = weakref.ref(iterator)
                steps.reach_batch("validation")
        elif phase not in ("test", "predict") and self._fetches.begins_evaluation(
            fetch,
            has_trained=steps.finished > 0,
            has_run_a_model=phase == "forward" and steps.has_found_forward(),
        ):
            self._pass = _Pass(fetch, weakref.ref(iterator))
            steps.reach_validation()

    def fetch_end(self, batch: object) -> None:
        if self._pass is not None and self._pass.batch_bytes is None:
            with torch_internals.without_torch_function():
                tensors = (tensor for _, tensor in _native.tensors_in(batch, "", objects=True))
                self._pass.batch_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    def exhausted(self, iterator: object) -> None:
        if self._pass is not None:
            if self._pass.leader() is iterator:
                self.end()
        elif self._latest is not None:
            self._fetches.exhausted(self._latest)
            if self._fetches.trains(self._latest):
                self._steps.exhaust_loader()

    def optimizer_made(self) -> None:
        self._fetches.doubt_the_mode()

    def train(self) -> None:
        """Backward or an optimizer is about to run, or a step is ended by hand."""
        mistaken = None
        if (current := self._pass) is not None:
            # A loop that was left by `break` has dropped its iterator, and was evaluation all the same.
            was_left = current.batches > 0 and current.leader() is None
            mistaken = None if was_left else current.fetch
            self.end()
        self._fetches.trained(mistaken, in_evaluation_mode=self._models.all_evaluate())

    def end(self) -> None:
        if self._pass is not None:
            self._end_batch(self._pass)
            self._pass = None
            self._steps.end_validation()
            self._open_step()

    def _end_batch(self, current: _Pass) -> None:
        if current.batch_bytes is not None:
            self._steps.end_batch(size=current.batch_bytes)
            current.batches, current.batch_bytes = current.batches + 1, None
