"""Runs the command on a real terminal."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time
from contextlib import contextmanager, suppress

from product import SUPPORT

ROWS, COLUMNS = 30, 120


@contextmanager
def on_terminal(*arguments, **variables):
    """Yields the process, and a function that reads its screen up to some text or to the end."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
    settings = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    process = subprocess.Popen(
        [sys.executable, "-m", "lightning_memprof", *arguments],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        cwd=SUPPORT,
        env=settings | {"TERM": "xterm"} | variables,
    )
    os.close(theirs)

    def read(until=None):
        screen = b""
        # Reading a terminal that nobody has open any more is an error.
        with suppress(OSError):
            while until is None or until.encode() not in screen:
                screen += os.read(ours, 4096)
        return screen.decode()

    read.descriptor = ours
    try:
        yield process, read
    finally:
        process.kill()
        process.wait()
        os.close(ours)


class Screen:
    """What a person would see there."""

    def __init__(self, descriptor):
        import pyte

        self._descriptor, self._screen = descriptor, pyte.Screen(COLUMNS, ROWS)
        self._stream = pyte.ByteStream(self._screen)

    def press(self, keys):
        os.write(self._descriptor, keys)

    def until(self, condition, timeout=60):
        """Returns its text, once that meets the condition."""
        deadline = time.monotonic() + timeout
        while True:
            while select.select([self._descriptor], [], [], 0.05)[0]:
                self._stream.feed(os.read(self._descriptor, 65536))
            if condition(text := "\n".join(self._screen.display)):
                return text
            assert time.monotonic() < deadline, text
