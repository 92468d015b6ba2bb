"""Whether the profiler's cost stays flat on the jobs of tests/support/scenarios/costly.py.

    python tests/bench/growing_cost.py [--scales 1 10] [--jobs KeptLabels Stages]

Each job runs with the callback and without, in processes of their own and on a GPU if there is one.
Times are CPU time that the callback adds to a step, or to a stage. "Early" is the second and third tenths
of the run, since the first has the start-up, and "late" the last two.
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


def row(job, scale):
    with tempfile.TemporaryDirectory() as folder:
        alone = json.loads(run("costly.py", job, folder, scale, "unprofiled").stdout)
        ours = json.loads(run("costly.py", job, folder, scale).stdout)
    base = statistics.median(alone["seconds"])
    early, late = (statistics.mean(ours["seconds"][part]) - statistics.mean(alone["seconds"][part]) for part in (slice(1, 3), slice(8, 10)))
    disk, half = ours["disk_bytes"], ours["steps"] // 2
    wall = (ours["wall_seconds"] - alone["wall_seconds"]) / ours["steps"]
    return (
        f"{job:18}{scale:>6g}{ours['steps']:>8}{base * 1e3:>10.2f}{early * 1e3:>10.2f}{late * 1e3:>10.2f}{wall * 1e3:>10.2f}"
        f"{disk[4] // half:>10}{(disk[9] - disk[4]) // half:>10}{(ours['resident_bytes'] - alone['resident_bytes']) / MIB:>10.1f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    options = parser.parse_args()
    print(f"{'':32}{'ms a step':>10}{'ms added':>20}{'':10}{'disk B a step':>20}{'MiB':>10}")
    print(f"{'job':18}{'scale':>6}{'steps':>8}{'alone':>10}{'early':>10}{'late':>10}{'wall':>10}{'1st half':>10}{'2nd half':>10}{'added':>10}")
    for job in options.jobs:
        for scale in options.scales:
            print(row(job, scale), flush=True)


if __name__ == "__main__":
    main()
