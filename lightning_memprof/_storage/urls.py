"""Tells a remote log folder from a local one, and keeps its password out of messages."""

import re
from pathlib import Path

_LOCAL = re.compile(r"^(file|local)://")
_PASSWORD = re.compile(r"(://[^/:@\s]*):[^/\s]*@")


def is_remote(folder: str) -> bool:
    return "://" in folder and not _LOCAL.match(folder)


def local_path(folder: str) -> str:
    return _LOCAL.sub("", folder)


def absolute(folder: str) -> str:
    """A name that stays right when the job changes its working directory."""
    return folder if is_remote(folder) else str(Path(local_path(folder)).expanduser().absolute())


def shown(text: str) -> str:
    return _PASSWORD.sub(r"\1:***@", text)


def describe(error: Exception) -> str:
    """A store's own words, as one line that is safe to print."""
    text = " ".join(f"{type(error).__name__}: {error}".removesuffix(": ").split())
    return "".join(character if character.isprintable() else "?" for character in shown(text))
