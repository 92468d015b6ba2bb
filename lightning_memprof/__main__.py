"""The `lightning-memprof` command."""

import signal
import sys

from lightning_memprof import _native

_NOTHING_READABLE = 2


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
    """Puts a local copy in the place of each URL."""
    if not any("://" in argument for argument in arguments):
        return arguments
    from lightning_memprof._storage.download import local_folder

    local = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        is_folder = before not in ("", "--output", "-o") and not argument.startswith("-")
        local.append(local_folder(argument) if is_folder else argument)
    return local


if __name__ == "__main__":
    sys.exit(main())
