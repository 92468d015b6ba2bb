"""The model of torch's CUDA allocator against the real one, after each event of seeded random sequences."""

import json
from typing import NamedTuple

import pytest
import torch
from product import MIB, run

from lightning_memprof import _native

pytestmark = pytest.mark.gpu

EVENTS = 3000
SEED = 0
TORCH = tuple(map(int, torch.__version__.split(".")[:2]))


class Case(NamedTuple):
    settings: str
    cap: int | None = None
    streams: int = 1


CAP = 600 * MIB
NOT_IN_OLD_TORCH = [
    # torch 2.4 fails an assertion of its own when it releases an oversize block of an expandable segment.
    Case("expandable_segments:True,max_split_size_mb:64,garbage_collection_threshold:0.6", CAP),
    Case("roundup_power2_divisions:[4:2,16:0,>:8]"),
]
CASES = [
    Case(""),
    Case("", streams=2),
    Case("", CAP),
    Case("", CAP, streams=2),
    Case("max_split_size_mb:64MB"),
    Case("max_split_size_mb:21", CAP),
    Case("max_split_size_mb:32", CAP, streams=2),
    Case("roundup_power2_divisions:4"),
    Case("roundup_power2_divisions:1"),
    # In torch 2.4, `>` also overwrites the entry before it, so the two are equal here.
    Case("roundup_power2_divisions:[2:8,8:1,16:2,32:4,>:4]", CAP),
    Case("garbage_collection_threshold:0.5", 2 * CAP),
    Case("garbage_collection_threshold:0.7, max_split_size_mb: 40", CAP, streams=2),
    Case("expandable_segments:True"),
    Case("expandable_segments:True", CAP),
    Case("expandable_segments:True", CAP, streams=2),
    *(NOT_IN_OLD_TORCH if TORCH >= (2, 11) else []),
    # torch keeps these two settings for the rest of the process, so they come last.
    Case("max_split_size_mb:32,max_non_split_rounding_mb:50", CAP),
    Case("large_segment_size_mb:32,max_split_size_mb:64", CAP),
    Case("large_segment_size_mb:12,expandable_segments:True", CAP),
]


def name(case):
    return f"{case.settings or 'default'}-{'capped' if case.cap else 'uncapped'}-{case.streams}"


@pytest.fixture(scope="module")
def real_runs(tmp_path_factory):
    """From a process of their own, whose allocator starts empty and whose settings harm no other test."""
    output = tmp_path_factory.mktemp("allocator") / "events.json"
    cases = [(*case, SEED + index, EVENTS) for index, case in enumerate(CASES)]
    run("random_allocations.py", json.dumps(cases), output)
    return dict(zip(CASES, json.loads(output.read_text()), strict=True))


def events_of(case, real_runs):
    return real_runs[case] or pytest.skip(f"torch {torch.__version__} lacks this setting")


def replay(model, events, is_told, live=()):
    """Yields each event with the model's totals. `is_told` says whether a request gets its real address."""
    addresses = {address: address for address, _ in live}
    for event in events:
        if event["action"] == "allocate":
            before = model.totals()[0]
            block = model.allocate(event["size"], event["stream"], event["address"] if is_told else None)
            assert (block is None) == (event["address"] is None), f"only one ran out of memory: {event}"
            if block:
                assert block[1] == event["totals"][0] - before, event
                assert block[0] == event["address"] or not is_told, event
                addresses[event["address"]] = block[0]
        elif event["action"] == "free":
            model.free(addresses.pop(event["address"]))
        elif event["action"] == "empty_cache":
            model.empty_cache()
        yield event, list(model.totals())


@pytest.mark.parametrize("case", CASES, ids=name)
def test_blocks_totals_peaks_and_failures_are_torchs(case, real_runs):
    events = events_of(case, real_runs)
    for event, totals in replay(_native.AllocatorModel(case.settings, TORCH, case.cap), events, is_told=True):
        assert totals == event["totals"], event
    if case.cap == CAP:
        assert any(event["action"] == "allocate" and event["address"] is None for event in events)


@pytest.mark.parametrize("case", CASES, ids=name)
def test_no_real_address_is_needed_where_ties_do_not_go_by_the_drivers(case, real_runs):
    if TORCH < (2, 13) and "expandable_segments:True" not in case.settings:
        pytest.skip("this torch breaks ties between segments by address")
    model = _native.AllocatorModel(case.settings, TORCH, case.cap)
    for event, totals in replay(model, events_of(case, real_runs), is_told=False):
        assert totals == event["totals"], event


def goes_by_age(case):
    """Whether torch picks the segments to release by their age or idle time, which a snapshot lacks."""
    releases_oversize = case.cap and "max_split_size_mb" in case.settings
    return "garbage" in case.settings or (releases_oversize and TORCH >= (2, 13))


@pytest.mark.parametrize("case", [case for case in CASES if not goes_by_age(case)], ids=name)
def test_a_model_restored_from_a_snapshot_goes_on_as_torch_does(case, real_runs):
    events = events_of(case, real_runs)
    (start,) = [index for index, event in enumerate(events) if event["action"] == "snapshot"]
    segments = [(tuple(place), *flags, tuple(pool)) for place, *flags, pool in events[start]["segments"]]
    live = list(map(tuple, events[start]["live"]))
    model = _native.AllocatorModel(case.settings, TORCH, case.cap)
    model.restore(segments, live)
    for event, totals in replay(model, events[start:], is_told=True, live=live):
        assert totals[:2] == event["totals"][:2], event
