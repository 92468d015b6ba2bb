"""How long the searches of Python's objects hold up a job that leaves a tensor in a cycle in every step.

    python tests/bench/search_pauses.py [--objects 1000000] [--steps 1000]

It runs that size and ten times that. Times are the training thread's processor time. A pause is a step
that took over 10 ms longer than the usual one, and includes the recording's start and its end.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from forked import Job, merge_here

PAUSE_S = 0.01


def measure(function, count, age, steps):
    with tempfile.TemporaryDirectory() as folder:
        (times,) = Job(folder, f"many_objects.{function}", count, age, steps).finish().said("steps")
        findings = merge_here(folder)["findings"]
    usual = statistics.median(times)
    pauses = [each - usual for each in times if each - usual > PAUSE_S]
    finding = next(each for each in findings if each["code"] in ("leak", "reference-cycle"))
    figures = (
        f"{len(pauses)} | {max(pauses, default=0):.2f} s | {sum(pauses):.2f} s | {sum(pauses) * 100:.0f} s"
    )
    print(
        f"| {function} | {count:,} | {age} | {figures} | {finding['code']}, {finding['holder']} |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    print("| Job | Objects | Cycle | Pauses | Longest | In all | 1% of a job of | Finding, holder |")
    print("|---" * 8 + "|")
    for count in (options.objects, 10 * options.objects):
        for function, age in (("fit", "young"), ("fit", "old"), ("script", "old")):
            measure(function, count, age, options.steps)


if __name__ == "__main__":
    main()
