"""Watches every operator of a few steps, to estimate memory traffic by line.

A dispatch mode is the only way to see operators with their tensors. torch would compute differently
under one, so the tap hides it from the kernels (rust/tap/src/modes.rs).
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from lightning_memprof import _native
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._probes import operator_bytes
from lightning_memprof._tensors.owners import Model

# Step 0 is warm-up, and step 1 sets the peaks that a sampled step is held against.
_FIRST_STEP = 2
_SAMPLES = 2


class _Watcher(torch_internals.dispatch_mode_class()):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, recorder: _native.Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.totals: dict[tuple[str, int, bool, str], list[int]] = defaultdict(lambda: [0, 0, 0])
        self.obstacle: str | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.obstacle is None:
            try:
                with torch_internals.without_torch_function():
                    self._count(func, args, kwargs or {}, result)
            except Exception as error:
                self.obstacle = f"the operator {func} could not be measured ({error})"
        return result

    def _count(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = torch_internals.schema(operator).name.removeprefix("aten::")
        site, backward = self._recorder.operator_site()
        devices = set()
        for device, read, written in operator_bytes.accesses(operator, args, kwargs, result):
            if device.type in ("cpu", "cuda") and read + written:
                total = self.totals[str(device), site, backward, name]
                total[0] += device not in devices
                total[1] += read
                total[2] += written
                devices.add(device)


class Traffic:
    def __init__(self, recorder: _native.Recorder, model: Model, obstacle: str | None) -> None:
        self._recorder = recorder
        self._model = model
        self._watcher: _Watcher | None = None
        self._samples = 0
        self._obstacle: str | None = None
        if obstacle is not None:
            self._give_up(obstacle)

    def begin(self, step: int) -> None:
        """Offers a step. `end` must follow in the same scope, since modes form a stack."""
        if (
            self._obstacle is not None
            or self._samples >= _SAMPLES
            or step < _FIRST_STEP
            or self._watcher is not None
        ):
            return
        compiled = any(torch_internals.is_compiled(module) for module in self._model.modules())
        if compiled or self._recorder.has_seen(torch_internals.COMPILED):
            self._give_up("the model is compiled, and watching its operators would change how it runs")
            return
        if torch_internals.current_dispatch_mode() is not None:
            self._give_up("another dispatch mode is active")
            return
        self._watcher = _Watcher(self._recorder).__enter__()
        if obstacle := _native.hide_dispatch_mode(self._watcher):
            self.end(whole=False)
            self._give_up(obstacle)
            return
        self._recorder.set_sampled(True)

    def end(self, whole: bool) -> None:
        # In a plain loop, a mode of the job's can be open around the step's end. Then a later call ends it.
        if (watcher := self._watcher) is None or torch_internals.current_dispatch_mode() not in (
            watcher,
            None,
        ):
            return
        self._watcher = None
        watcher.__exit__(None, None, None)
        self._recorder.set_sampled(False)
        if watcher.obstacle is not None:
            self._give_up(watcher.obstacle)
        elif whole:
            self._samples += 1
            self._recorder.add_traffic(list(watcher.totals.items()))

    def close(self) -> None:
        self.end(whole=False)
        if self._samples == 0 and self._obstacle is None:
            self._give_up(
                f"it needs an optimizer step from step {_FIRST_STEP} on that is not the last of the fit"
            )

    def _give_up(self, obstacle: str) -> None:
        self._obstacle = obstacle
        self._recorder.note("traffic", obstacle)
