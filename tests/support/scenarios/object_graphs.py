"""Holds the walk of Python's objects against naive ones, on random graphs. It needs no torch.

python object_graphs.py EXTENSION SEEDS
"""

import collections
import functools
import gc
import importlib.util
import itertools
import random
import sys
import threading
import time
import types

spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)

NOBODYS = types.SimpleNamespace(package="", foreign=[""])
# Each planted text is a different power of two times this long, so a sum says which were counted.
UNIT = 1 << 16


class Plain:
    pass


class Slotted:
    __slots__ = ("first", "second", "third")


class Unhashable(type):
    def __eq__(cls, other):
        raise AssertionError("the job's code ran")


class Hostile(metaclass=Unhashable):
    def __getattribute__(self, name):
        raise AssertionError("the job's code ran")


def closure():
    first = None

    def keep(value):
        nonlocal first
        first = value

    return keep


def paused():
    first = yield
    yield first


def caught():
    try:
        raise ValueError(1)
    except ValueError as error:
        return error


def make(draws):
    """An object, and the ways to give it a reference, each with the text of that link."""
    kind = draws.choice(
        ["list", "deque", "dict", "object", "slots", "hostile", "closure", "generator", "user"]
    )
    if kind in ("list", "deque"):
        made = [] if kind == "list" else collections.deque()
        return made, [("[*]", made.append)] * 3
    if kind in ("dict", "user"):
        made = {} if kind == "dict" else collections.UserDict()
        keys = (("first", '["first"]'), (7, "[*]"), ("layer3", "[*]"))
        return made, [(text, functools.partial(made.__setitem__, key)) for key, text in keys]
    if kind == "closure":
        return (made := closure()), [(".<closure>.first", made)]
    if kind == "generator":
        next(made := paused())
        return made, [(".<paused>.first", made.send)]
    made = {"object": Plain, "slots": Slotted, "hostile": Hostile}[kind]()
    return made, [
        (f".{name}", functools.partial(object.__setattr__, made, name)) for name in Slotted.__slots__
    ]


def random_graph(draws, leaves):
    """Its objects with the `leaves` last, and for each one the texts and targets of its references."""
    made = [make(draws) for _ in range(draws.randrange(2, 14))]
    objects = [each for each, _ in made] + leaves
    edges = [[] for _ in objects]
    for source, (_, ways) in enumerate(made):
        for text, link in ways[: draws.randrange(1, 4)]:
            target = draws.randrange(len(objects))
            link(objects[target])
            edges[source].append((text, target))
    return objects, edges


def shortest_paths(edges):
    """For each object that the first leads to, all the shortest ways there."""
    paths, level = {}, {0: {("root",)}}
    while level:
        paths.update(level)
        following = collections.defaultdict(set)
        for source, ways in level.items():
            for text, target in edges[source]:
                if target not in paths:
                    following[target] |= {(*way, text) for way in ways}
        level = following
    return paths


def census(roots, whole_process=False, code=NOBODYS, digests=False):
    options = {"seconds": 60, "notable": [UNIT, *[float("inf")] * 5], "exclusive": False, "digests": digests}
    return native.take_census(
        roots, code, types.SimpleNamespace(whole_process=whole_process, **options), None
    )


def check_sizes_and_paths(draws):
    leaves = [bytes(UNIT << power) for power in range(6)]
    objects, edges = random_graph(draws, leaves)
    before = list(map(sys.getrefcount, objects))
    parts = {tuple(part["steps"]): part for part in census([("root", objects[0])])["parts"]}
    assert list(map(sys.getrefcount, objects)) == before
    paths = shortest_paths(edges)
    reached = [at for at in paths if type(objects[at]) is bytes]
    weighed = int(parts[("root",)]["weight"][0]) // UNIT if ("root",) in parts else 0
    assert weighed == sum(len(objects[at]) for at in reached) // UNIT
    for at in reached:
        holders = [parts[path]["weight"][0] for path in paths[at] if path in parts]
        is_a_chain = any(path.count(step) > 3 for path in paths[at] for step in path if step != "[*]")
        assert is_a_chain or any(int(size) & len(objects[at]) for size in holders), (paths[at], list(parts))
    for steps, part in parts.items():
        if part["length"] is not None and "[*]" not in steps and steps[0] == "root":
            assert native.length_at(objects[0], list(steps), NOBODYS) == part["length"]
    return len(reached)


def check_garbage(draws):
    """What the walk takes for garbage is what the collector then releases."""
    gc.collect()
    objects, edges = random_graph(draws, [bytes(UNIT << power) for power in range(6)])
    kept, sizes = objects[0], {at: len(each) for at, each in enumerate(objects) if type(each) is bytes}
    in_use = set(shortest_paths(edges))
    # Reference counts release whatever no cycle leads to.
    left = set(range(len(objects)))
    while unreferenced := left - {0} - {target for source in left for _, target in edges[source]}:
        left -= unreferenced
    del objects
    weighed = int(census([("root", kept)], whole_process=True)["garbage"][0][0]) // UNIT
    assert weighed == sum(size for at, size in sizes.items() if at in left - in_use) // UNIT
    return weighed > 0


def check_instances():
    old = [Plain() for _ in range(5)]
    gc.collect()
    middle = Plain()
    gc.collect(0)
    expected = [each for each in gc.get_objects() if type(each) is Plain] + [Plain()]
    found, is_whole = native.instances_of(Plain)
    assert (sorted(map(id, found)), is_whole) == (sorted(map(id, expected)), True)
    assert len(found) == len(old) + 2
    assert any(each is middle for each in found)


def check_variables(argument):
    """Cells and plain variables are read, and the frame is left with no copy of them."""
    plain, cell, gone = bytes(UNIT), bytes(2 * UNIT), bytes(8 * UNIT)
    uses = lambda: (cell, argument)  # noqa: E731, F841
    del gone
    before = sys.getrefcount(plain)
    parts = census([], code=types.SimpleNamespace(package="__main__", foreign=[""]))["parts"]
    found = {part["path"]: int(part["weight"][0]) // UNIT for part in parts}
    assert {"plain": 1, "cell": 2, "argument": 4}.items() <= found.items(), found
    assert "gone" not in found
    assert sys.getrefcount(plain) == before


def check_caches():
    for most, calls, length in ((None, 40, 40), (30, 40, 30), (9000, 9500, 9000)):
        cached = functools.lru_cache(most)(lambda key: bytes(UNIT if key >= calls - 20 else 0))  # noqa: B023
        list(map(cached, range(calls)))
        (part,) = census([("cached", cached)])["parts"][:1]
        assert (part["path"], part["length"], part["max_length"]) == ("cached.<cache>[*]", length, most), part
        assert 20 <= part["weight"][0] / UNIT < 21 + length / 200


def check_that_no_other_thread_runs():
    """It comes first, since some things release the GIL only when they are first used. The collector is off
    for just as long as a walk lasts."""

    def spin():
        while not done:
            seen.add(gc.isenabled())

    odd = [Hostile(), closure(), paused(), ValueError(1), itertools.tee([1]), itertools.cycle([1]), {1, 2}]
    odd += [functools.cache(len), collections.deque(range(99)), dict.fromkeys(range(99)), Slotted(), "\ud800"]
    odd += [caught(), lambda value=odd, *, other=odd: value]
    next(odd[2])
    seen, done = set(), False
    # An audit hook is Python code. filelock, which torch imports, has one.
    sys.addaudithook(lambda *_: seen.add(gc.isenabled()))
    sys.setswitchinterval(1e-6)
    (thread := threading.Thread(target=spin)).start()
    time.sleep(0.01)
    census(
        [("odd", odd)],
        whole_process=True,
        code=types.SimpleNamespace(package="__main__", foreign=[""]),
        digests=True,
    )
    native.instances_of(Plain)
    done = True
    thread.join()
    assert seen == {True}


check_that_no_other_thread_runs()
gc.disable()
check_variables(bytes(4 * UNIT))
check_caches()
check_instances()
seeds = range(int(sys.argv[2]))
print(
    sum(check_sizes_and_paths(random.Random(seed)) for seed in seeds) > len(seeds),
    sum(check_garbage(random.Random(seed)) for seed in seeds[::8]) > 0,
)
