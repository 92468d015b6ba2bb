"""How long the searches of Python's objects hold up a leaking job, and how much memory they add.

    python tests/bench/search_pauses.py [--objects 5000000] [--shapes chain graph]

The job has that many other objects, in each shape. Its leaks are in its model, or in a library's globals, so
that the whole process is searched. Times are the training thread's processor time.
"""

import argparse
import sys
import tempfile
from pathlib import Path

SUPPORT = Path(__file__).parents[1] / "support"
sys.path[:0] = [str(SUPPORT), str(SUPPORT / "scenarios")]

from forked import Job, merge_here  # noqa: E402
from vast import SHAPES  # noqa: E402

STEPS = 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=5_000_000)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES)
    options = parser.parse_args()
    print("| Shape | Longest pause | Memory added | Holders found |\n" + "|---" * 4 + "|")
    for shape in options.shapes:
        for in_a_library in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                job = Job(folder, "vast.leak", shape, options.objects, STEPS, in_a_library).finish()
                (longest,), (added,) = job.said("longest"), job.said("added")
                holders = [
                    each["holder"] for each in merge_here(folder)["findings"] if "leak" in each["code"]
                ]
            print(f"| {shape} | {longest:.2f} s | {added:.0f} MiB | {holders} |", flush=True)


if __name__ == "__main__":
    main()
