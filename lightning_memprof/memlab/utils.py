"""Spells sizes. The module has this name because pytorch_memlab's users import it by that name."""

import math

__all__ = ["readable_size"]

_UNITS = "BKMGTP"


def readable_size(num_bytes: float) -> str:
    """Bytes in powers of 1024, such as `4.00M`. NaN, which marks a missing figure, is empty."""
    if math.isnan(num_bytes):
        return ""
    power = sum(abs(num_bytes) >= 1024**each for each in range(1, len(_UNITS)))
    return f"{num_bytes / 1024**power:.2f}{_UNITS[power]}"
