"""The share of a core that `watch` takes for 64 ranks, on a terminal.

    python tests/bench/watch_cost.py

One real job leaks for a minute. Its journal is copied to 64 ranks' folders as it grows.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from forked import Job, until
from terminal import Screen, on_terminal

RANKS, SECONDS = 64, 60


def processor_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


with tempfile.TemporaryDirectory() as scratch:
    job = Job(Path(scratch, "job"), "jobs.leak", 10 * SECONDS + 200, 0.1)
    job.wait_for("step")
    journal = until(lambda: next(job.folder.glob("**/journal-*"), None))
    copies = [Path(scratch, "logs", f"rank={rank}", journal.name) for rank in range(RANKS)]
    with journal.open("rb") as source:

        def copy_what_is_new():
            new = source.read()
            for copy in copies:
                copy.parent.mkdir(parents=True, exist_ok=True)
                with copy.open("ab") as file:
                    file.write(new)

        copy_what_is_new()
        with on_terminal("watch", Path(scratch, "logs")) as (process, read):
            screen, started = Screen(read.descriptor), time.monotonic()
            while (elapsed := time.monotonic() - started) < SECONDS:
                time.sleep(0.5)
                copy_what_is_new()
                text = screen.until(lambda _: True)
            print(f"{text}\n{processor_seconds(process.pid) / elapsed:.1%} of a core")
    job.kill()
