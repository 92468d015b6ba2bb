"""Sends seeded random requests to torch's CUDA allocator, and writes down what it did with each.

    random_allocations.py CASES_JSON OUTPUT

Each case is its settings, its cap in bytes or null, its number of streams, a seed and a number of events.
"""

import json
import random
import sys
import warnings
from pathlib import Path

import torch

MIB = 1 << 20
# Sizes at which a rule changes, or which leave a rest at which one does.
EDGES = [512, 2048, MIB, *(mib * MIB for mib in (2, 9, 10, 12, 19, 20, 32, 40, 44, 63, 64, 84))]
# The live bytes swing up to about this and back, so that the cache both misses and fills.
MOST_LIVE = 700 * MIB
SWING_EVENTS = 250


def random_size(rng, earlier):
    kind = rng.random()
    # A training step repeats its sizes, which makes ties between cached blocks.
    if kind < 0.35 and earlier:
        return rng.choice(earlier)
    if kind < 0.55:
        return max(1, rng.choice(EDGES) + rng.choice([-512, -1, 0, 0, 1, 512]))
    return int(2 ** (rng.uniform(0, 20) if kind < 0.7 else rng.uniform(18, 27.3)))


def totals():
    stats = torch.cuda.memory_stats_as_nested_dict()
    return [
        stats[kind]["all"][at] for at in ("current", "peak") for kind in ("allocated_bytes", "reserved_bytes")
    ]


def snapshot():
    segments, live = [], []
    for each in torch.cuda.memory_snapshot():
        place = (each["address"], each["total_size"], each["stream"])
        segments.append(
            (place, each["segment_type"] == "small", each["is_expandable"], each["segment_pool_id"])
        )
        live += [
            (block["address"], block["size"]) for block in each["blocks"] if block["state"] != "inactive"
        ]
    return {"action": "snapshot", "segments": segments, "live": live}


def allocate(size, stream):
    try:
        address = torch.cuda.caching_allocator_alloc(size, stream=stream)
    except torch.cuda.OutOfMemoryError:
        address = None
    return {"action": "allocate", "size": size, "stream": stream.cuda_stream, "address": address}


def events(streams, seed, count):
    rng = random.Random(seed)
    # These stay, as a model's parameters do. A snapshot does not show where an expandable segment
    # starts once its first page is unmapped.
    lasting = [allocate(size, stream) | {"totals": totals()} for stream in streams for size in (512, 2 * MIB)]
    yield from lasting
    live, sizes = [], []
    for index in range(count):
        is_growing = index // SWING_EVENTS % 2 == 0 and totals()[0] < MOST_LIVE
        if index == count // 2:
            event = snapshot()
        elif rng.random() < 0.004:
            torch.cuda.empty_cache()
            event = {"action": "empty_cache"}
        elif live and rng.random() < (0.35 if is_growing else 0.6):
            event = {"action": "free", "address": live.pop(rng.randrange(len(live)))}
            torch.cuda.caching_allocator_delete(event["address"])
        else:
            sizes.append(random_size(rng, sizes[-12:]))
            event = allocate(sizes[-1], rng.choice(streams))
            live += filter(None, [event["address"]])
        yield event | {"totals": totals()}
    for address in live + [event["address"] for event in lasting]:
        torch.cuda.caching_allocator_delete(address)
        yield {"action": "free", "address": address, "totals": totals()}
    torch.cuda.empty_cache()
    yield {"action": "empty_cache", "totals": totals()}


def run(settings, cap, stream_count, seed, count):
    """Returns None if this version of torch lacks a setting."""
    try:
        # torch keeps this one setting when a later text does not name it.
        torch.cuda.memory._set_allocator_settings("expandable_segments:False")
        torch.cuda.memory._set_allocator_settings(settings)
    except (RuntimeError, ValueError) as error:
        if "Unrecognized" not in str(error):
            raise
        return None
    # torch rounds the fraction's bytes down.
    torch.cuda.set_per_process_memory_fraction((cap + 0.5) / torch.cuda.mem_get_info()[1] if cap else 1.0)
    torch.cuda.reset_peak_memory_stats()
    streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(stream_count - 1))]
    return list(events(streams, seed, count))


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    torch.cuda.init()
    Path(sys.argv[2]).write_text(json.dumps([run(*case) for case in json.loads(sys.argv[1])]))
