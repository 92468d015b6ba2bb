"""Puts the profiler around a library's method, where the library has no hook for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

_MARK = "wrapped_by_memprof"


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on `wrapper` is called, with the original and then its arguments.

    Nothing happens if `owner` has no such attribute, or if that is wrapped already.
    """
    original = getattr(owner, name, None)
    if original is None or getattr(original, _MARK, None) == wrapper:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(wrapped)[_MARK] = wrapper
    setattr(owner, name, wrapped)
