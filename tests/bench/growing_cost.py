"""Whether the profiler's cost stays flat on the jobs of tests/support/scenarios/costly.py.

    python tests/bench/growing_cost.py [--scales 1 10] [--jobs KeptLabels Stages]

Each job runs with the callback and without, in processes of their own and on a GPU if there is one.
The figures are what the callback adds to a step, or to a stage. "Early" CPU time is the median of the second
to fourth tenths of the run, since the first has the start-up, and "late" that of the last three. Wall time
is the mean of the whole run. Bytes are written for a step in each half. MiB is the highest resident size.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from product import MIB, run
from scenarios.costly import JOBS

HEADS = ("scale", "steps", "alone ms", "early +ms", "late +ms", "wall +ms", "B early", "B late", "+MiB")


def figures(job, scale):
    with tempfile.TemporaryDirectory() as folder:
        alone = json.loads(run("costly.py", job, folder, scale, "unprofiled").stdout)
        ours = json.loads(run("costly.py", job, folder, scale).stdout)
    added = [with_us - without for with_us, without in zip(ours["seconds"], alone["seconds"], strict=True)]
    wall = (ours["wall_seconds"] - alone["wall_seconds"]) / ours["steps"]
    times = (
        statistics.median(alone["seconds"]),
        statistics.median(added[1:4]),
        statistics.median(added[7:]),
        wall,
    )
    disk, half = ours["disk_bytes"], ours["steps"] // 2
    resident = (ours["resident_bytes"] - alone["resident_bytes"]) / MIB
    milliseconds = (f"{seconds * 1e3:.2f}" for seconds in times)
    return (
        f"{scale:g}",
        ours["steps"],
        *milliseconds,
        disk[4] // half,
        (disk[9] - disk[4]) // half,
        f"{resident:.1f}",
    )


def show(name, cells):
    print(f"{name:18}", *(f"{cell:>10}" for cell in cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    options = parser.parse_args()
    show("job", HEADS)
    for job in options.jobs:
        for scale in options.scales:
            show(job, figures(job, scale))


if __name__ == "__main__":
    main()
