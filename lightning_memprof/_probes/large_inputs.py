"""Notes each batch that has a larger tensor than any before it, with the shape that is usual for that tensor.

The row is written before the batch is worked on, so it is there however the step ends. Among batches in
random order, such records become ever rarer.
"""

from __future__ import annotations

import math
import statistics
from collections import deque

from lightning_memprof import _native
from lightning_memprof._tensors.quick_tags import BatchShapes

# The usual shape is the median of this many of the latest batches.
_WINDOW = 64
# A batch whose keys never repeat must not fill the table of names.
_MAX_NAMES = 256


class LargeInputs:
    """Follows the batches of one kind: training's, or validation's."""

    def __init__(self, recorder: _native.Recorder) -> None:
        self._rows = _native.PostMortem(recorder)
        self._latest: deque[BatchShapes] = deque(maxlen=_WINDOW)
        self._most_elements: dict[str, int] = {}

    def see(self, shapes: BatchShapes) -> None:
        # A batch with the form of the one before it comes as the same object.
        if not self._latest or shapes is not self._latest[-1]:
            for name, shape in shapes.items():
                self._see_tensor(name, shape)
        self._latest.append(shapes)

    def _see_tensor(self, name: str, shape: tuple[int, ...]) -> None:
        elements, most = math.prod(shape), self._most_elements.get(name)
        if most is None:
            if len(self._most_elements) < _MAX_NAMES:
                self._most_elements[name] = elements
        elif elements > most:
            self._most_elements[name] = elements
            earlier = [batch[name] for batch in self._latest if len(batch.get(name, ())) == len(shape)]
            if earlier:
                usual = [statistics.median_high(sizes) for sizes in zip(*earlier, strict=True)]
                self._rows.add_large_input(name, shape, usual)
