"""`%mlrun` and `%%mlrun`. Only `%load_ext` imports this, so IPython is not a dependency."""

# IPython's decorators have no types.
# mypy: allow-untyped-decorators

from __future__ import annotations

import re
from pathlib import Path
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from lightning_memprof.memlab._columns import DEFAULT_COLUMNS
from lightning_memprof.memlab._line_profiler import LineProfiler

_VALUE = r"""(?:"[^"]*"|'[^']*'|\S+)"""
_FLAG = (
    rf"(?:-[Drq]*[fcgT]\s*{_VALUE}|--(?:function|column|gpu|dump-profile)[=\s]\s*{_VALUE}"
    r"|-[Drq]+|--no_default_columns|--return-profiler|--quiet)(?=\s|$)"
)
# Flags come before the statement or after it. The statement is cut out whole, spaces and quotes included.
_LINE = re.compile(rf"\s*((?:{_FLAG}\s*)*)(.*?)((?:\s+{_FLAG})*)\s*", re.DOTALL)


@magics_class
class MemlabMagics(Magics):
    @magic_arguments()
    @argument("-f", "--function", action="append", default=[], help="A function to profile. Repeat for more.")
    @argument(
        "-c",
        "--column",
        action="append",
        default=[],
        help="Another column: hits, net_bytes or a key of torch.cuda.memory_stats(). Repeat for more.",
    )
    @argument("-D", "--no_default_columns", action="store_true", help="Show only the columns given with -c.")
    @argument("-g", "--gpu", default="0", help="The GPU's index, cuda for the current GPU, or cpu.")
    @argument("-r", "--return-profiler", action="store_true", help="Return the LineProfiler, not its table.")
    @argument("-q", "--quiet", action="store_true", help="Show no table.")
    @argument("-T", "--dump-profile", metavar="FILE", help="Write the table to this file as text.")
    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def mlrun(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
        """Runs a statement or a cell, and shows the memory of each line of the functions named with -f."""
        shell: Any = self.shell
        flags, statement = _split(line)
        options = parse_argstring(self.mlrun, shell.var_expand(flags))
        if not options.function or not (cell or statement).strip() or (cell is not None and statement):
            raise UsageError("Write `%mlrun -f FUNCTION STATEMENT`, or `%%mlrun -f FUNCTION` above a cell.")
        source = shell.transform_cell(cell or statement)
        code = compile(source, shell.compile.cache(source), "exec", dont_inherit=True)
        functions = [_find(_unquote(name), code, shell.user_global_ns, local_ns) for name in options.function]
        columns = [*(() if options.no_default_columns else DEFAULT_COLUMNS), *map(_unquote, options.column)]
        try:
            target = int(options.gpu) if options.gpu.isdecimal() else _unquote(options.gpu)
            profiler = LineProfiler(*functions, target_gpu=target, columns=columns)
        except ValueError as error:
            raise UsageError(str(error)) from None

        try:
            with profiler:
                exec(code, shell.user_global_ns, local_ns)
        except BaseException:
            # After running out of memory, the lines up to there are what the user came for.
            if not options.quiet:
                profiler.print_stats()
            raise
        finally:
            if options.dump_profile is not None:
                Path(_unquote(options.dump_profile)).expanduser().write_text(str(profiler.display()), "utf-8")
        if options.return_profiler:
            return profiler
        return None if options.quiet else profiler.display()


def _split(line: str) -> tuple[str, str]:
    match = _LINE.fullmatch(line)
    before, statement, after = match.groups() if match else ("", line, "")
    if statement.startswith("-"):
        raise UsageError(
            f"{statement.split()[0]} is not a flag of %mlrun, or lacks its value. See `%mlrun?`."
        )
    return f"{before} {after}", statement


def _unquote(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word


def _find(name: str, cell: CodeType, global_ns: dict[str, Any], local_ns: dict[str, Any] | None) -> Any:
    """A function that the cell itself defines wins over an older one of that name."""
    code: CodeType | None = cell
    for part in name.split("."):
        inside = () if code is None else reversed(code.co_consts)
        code = next((each for each in inside if isinstance(each, CodeType) and each.co_name == part), None)
    try:
        return code or eval(name, global_ns, local_ns)
    except (NameError, AttributeError, LookupError, SyntaxError) as error:
        raise UsageError(f"Could not find the function {name!r}: {error}") from None
