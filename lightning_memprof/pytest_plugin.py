"""`@pytest.mark.limit_torch_memory("2GiB")`.

pytest loads this module in every environment that has the package. So it imports nothing more, and has only
hooks that run once.
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable

import pytest

_MARKER = "limit_torch_memory"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{_MARKER}(size): fail if the tensors that the test makes peak above that size"
    )


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    # A hook wrapper that fails a test after it has run needs pluggy 1.1, and pytest 7 also runs with 1.0.
    for item in items:
        if (marker := item.get_closest_marker(_MARKER)) is not None:
            vars(item)["setup"] = functools.partial(_set_up, item.setup, marker)
            vars(item)["runtest"] = functools.partial(_run, item.runtest, marker)


def _limit(marker: pytest.Mark) -> int:
    from lightning_memprof import _native

    given = [*marker.args, *marker.kwargs.values()]
    if len(given) != 1 or type(given[0]) not in (str, int):
        pytest.fail(f'{_MARKER} takes one size, such as "2GiB"', pytrace=False)
    try:
        return _native.parse_size(given[0] if isinstance(given[0], str) else f"{given[0]} B")
    except ValueError as error:
        problem = f"{_MARKER}({given[0]!r}): {error}"
    pytest.fail(problem, pytrace=False)


def _set_up(set_up: Callable[[], None], marker: pytest.Mark) -> None:
    _limit(marker)
    set_up()


def _run(run: Callable[[], None], marker: pytest.Mark) -> None:
    from lightning_memprof._drivers.script import limit

    with tempfile.TemporaryDirectory(prefix="lightning-memprof-") as folder:
        with limit.recorded(folder) as recording:
            run()
        if (failure := limit.failure(recording, _limit(marker))) is not None:
            pytest.fail(failure, pytrace=False)
