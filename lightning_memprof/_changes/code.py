"""Reads which functions a function may call and which names it uses. It runs none of them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from lightning_memprof._internals import containers

# Their state belongs to the process or to the training loop, and not to a model's forward.
_INFRASTRUCTURE = sys.stdlib_module_names | {
    "accelerate",
    "deepspeed",
    "lightning",
    "lightning_fabric",
    "lightning_memprof",
    "numpy",
    "pytorch_lightning",
    "torch",
    "triton",
}
# Following calls by name can lead through a whole library. The nearest functions come first.
_MAX_FUNCTIONS = 200
_CODE = (FunctionType, MethodType, staticmethod, classmethod, type, ModuleType)


def is_infrastructure(module_name: object) -> bool:
    return (
        type(module_name) is str
        and module_name != "__main__"
        and module_name.partition(".")[0] in _INFRASTRUCTURE
    )


@functools.lru_cache(maxsize=4096)
def _codes_in(code: CodeType) -> tuple[CodeType, ...]:
    """With those of its lambdas, comprehensions and inner functions."""
    return code, *(inner for each in code.co_consts if type(each) is CodeType for inner in _codes_in(each))


def scopes_of(
    function: FunctionType, owner: type | None, kinds: tuple[type, ...] = (object,)
) -> Iterator[tuple[object, dict[str, object]]]:
    """Each place outside its locals that the function can reach by a name, with the values of these `kinds`.

    Those are its globals, its closure's cells, the class of `self`, and the classes and modules it names.
    """

    def values(table: Any) -> dict[str, object]:
        found = containers.classes(table, names).items()
        return {name: table.get(name) for name, kind in found if issubclass(kind, kinds)}

    names = {name: None for code in _codes_in(function.__code__) for name in code.co_names}
    variables = values(function.__globals__)
    yield function.__globals__, variables
    named = [owner, *variables.values()]
    for cell in function.__closure__ or ():
        # The variable may not be assigned yet.
        with suppress(ValueError):
            if issubclass(next(map(type, map(attrgetter("cell_contents"), [cell]))), kinds):
                named.append(cell.cell_contents)
                yield cell, {"cell_contents": named[-1]}
    for place in named:
        if issubclass(type(place), type):
            bases = reversed(type.__getattribute__(place, "__mro__"))
            tables = [vars(base) for base in bases if not is_infrastructure(base.__module__)]
        elif type(place) is ModuleType and not is_infrastructure(place.__name__):
            tables = [vars(place)]
        else:
            continue
        yield place, {name: value for table in tables for name, value in values(table).items()}


def functions_under(start: object, owner: type | None) -> list[FunctionType]:
    """`start`, and the functions and the methods of `owner` that it names, directly or not."""
    found: dict[FunctionType, None] = {}
    waiting: list[Any] = [start]
    for value in waiting:
        if type(value) in (MethodType, staticmethod, classmethod):
            value = value.__func__
        if type(value) is not FunctionType or value in found:
            continue
        if is_infrastructure(value.__globals__.get("__name__")):
            waiting.append(vars(value).get("__wrapped__"))
        elif len(found) < _MAX_FUNCTIONS:
            found[value] = None
            waiting += (each for _, values in scopes_of(value, owner, _CODE) for each in values.values())
    return list(found)


def codes_under(start: object, owner: type | None) -> list[tuple[CodeType, dict[str, Any]]]:
    """All the code of those functions, each with its globals."""
    return [
        (code, each.__globals__)
        for each in functions_under(start, owner)
        for code in _codes_in(each.__code__)
    ]
