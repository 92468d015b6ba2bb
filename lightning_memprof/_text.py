"""Keeps users' names and source from acting on a terminal."""


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text.expandtabs(4))
