"""`@pytest.mark.limit_torch_memory("2GiB")`.

pytest loads this module in every environment that has the package. So it imports nothing more, and has only
hooks that run once, until a test has the marker.
"""

from __future__ import annotations

import tempfile
from collections.abc import Generator

import pytest

_MARKER = "limit_torch_memory"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{_MARKER}(size): fail if the tensors that the test makes peak above that size"
    )


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.pluginmanager.has_plugin(_MARKER) and any(
        item.get_closest_marker(_MARKER) for item in items
    ):
        config.pluginmanager.register(_Limits(), _MARKER)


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


class _Limits:
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if (marker := item.get_closest_marker(_MARKER)) is not None:
            _limit(marker)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if (marker := item.get_closest_marker(_MARKER)) is None:
            return (yield)
        from lightning_memprof._drivers.script import limit

        with tempfile.TemporaryDirectory(prefix="lightning-memprof-") as folder:
            with limit.recorded(folder) as recording:
                yield
            if (failure := limit.failure(recording, _limit(marker))) is not None:
                pytest.fail(failure, pytrace=False)
        return None
