"""The `lightning-memprof` command."""

import itertools
import os
import signal
import sys

from lightning_memprof import _native

_NOTHING_READABLE = 2
_OUTPUT = ("--output", "-o")
_NO_PATH = ("--run", "--run-a", "--run-b", "--with")
_MAY_NEED_A_COPY = (".zip", ".tar", "gz")


def main() -> int:
    if sys.argv[1:2] == ["run"]:
        from lightning_memprof._drivers.script import command

        command.run(sys.argv[2:])
    try:
        arguments = _with_local_folders(sys.argv[1:])
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return _NOTHING_READABLE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    # Python's own handler would only run once the Rust code had returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["lightning-memprof", *arguments])


def _with_local_folders(arguments: list[str]) -> list[str]:
    """Expands a `~` that the shell has left, and puts a local copy in the place of each URL or archive."""
    local = arguments[:1]
    for before, argument in itertools.pairwise(arguments):
        option, equals, value = (
            argument.partition("=") if argument.startswith("--") else (before, "", argument)
        )
        if option in _NO_PATH or not value or value.startswith("-"):
            local.append(argument)
            continue
        value = os.path.expanduser(value)  # noqa: PTH111
        if option not in _OUTPUT and ("://" in value or value.lower().endswith(_MAY_NEED_A_COPY)):
            from lightning_memprof._storage.download import local_folder

            value = local_folder(value)
        local.append(f"{option}={value}" if equals else value)
    return local


if __name__ == "__main__":
    sys.exit(main())
