"""The `lightning-memprof` command."""

import signal
import sys

from lightning_memprof import _native


def main() -> int:
    # Python's own handler would only run once the Rust code had returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["lightning-memprof", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
