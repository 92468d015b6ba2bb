"""The recording of a job that was killed, or is still running."""

import collections
import os
import random
import signal
import time

import pytest
from deaths import assert_names_the_leak, assert_recent
from forked import Job, merge_here, nodes, until

KILLS = int(os.environ.get("KILLS", 40))
AT_ONCE = 4
# A fit's steps and the pause in each, what the job says before the kill is timed, and the longest delay.
# The second kind is killed around its start, and the third among many short stages.
KINDS = [(30, 0.1, ("step", 1), 3.5), (3, 0, ("ready", 1), 0.5), (3, 0, ("began", 2), 0.8)]


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda each: each.name
)
def test_a_signal_costs_at_most_two_seconds_and_the_leak_is_named(tmp_path, number):
    job = Job(tmp_path, "jobs.leak", 1000, 0.05)
    job.wait_for("step", 55)
    death = job.kill(number)
    report = merge_here(tmp_path)
    assert (report["ranks"][0]["status"], report["warnings"], job.said("warning")) == ("unfinished", [], [])
    # A signal that Python handles loses nothing.
    assert_recent(job, report, death, within=2 if number == signal.SIGKILL else 0)
    assert_names_the_leak(report)


def test_one_rank_crashes_while_the_other_hangs(tmp_path):
    hanging, crashing = nodes([tmp_path / "0", tmp_path / "1"], "jobs.crash_or_hang", 30)
    until(crashing.has_ended)
    assert crashing.code == -signal.SIGSEGV, crashing.stderr
    hanging.wait_for("stopping")
    time.sleep(2)
    while_hanging = merge_here(tmp_path)
    hanging.kill()
    for report in (while_hanging, merge_here(tmp_path)):
        assert [rank["status"] for rank in report["ranks"]] == ["unfinished"] * 2
        assert (report["ranks"][0]["steps"], report["warnings"]) == (30, [])
        assert_recent(crashing, report, crashing.said("stopping")[0], rank=1)
        assert_names_the_leak(report, ranks=(0, 1))


def test_a_running_job_is_read_while_its_files_are_made_and_sealed(tmp_path):
    job = Job(tmp_path, "jobs.stages", 10, 0, 15)
    job.wait_for("began")
    seen = []
    while not job.has_ended():
        report = merge_here(tmp_path)
        # A journal is empty for an instant after it is made.
        assert [warning for warning in report["warnings"] if "before its first rows" not in warning] == []
        seen.append(sum(stage["status"] == "finished" for stage in report["ranks"][0]["stages"]))
    job.finish()
    assert seen == sorted(seen)
    assert len(set(seen)) > 3


def test_kills_at_random_moments_leave_no_unreadable_run(tmp_path):
    """KILLS=200 in the environment gives the full trial."""
    chance, waiting = random.Random(1), [tmp_path / str(number) for number in range(KILLS)]
    running, left = {}, collections.Counter()
    while waiting or running:
        if waiting and len(running) < AT_ONCE:
            steps, pause, start, longest = KINDS[len(waiting) % len(KINDS)]
            running[Job(waiting.pop(), "jobs.stages", steps, pause, 10_000)] = (None, start, longest)
        for job, (due, (word, count), longest) in list(running.items()):
            if due is None and (len(job.said(word)) >= count or job.has_ended()):
                running[job] = (time.monotonic() + chance.uniform(0, longest), (word, count), longest)
            elif due is not None and time.monotonic() >= due:
                del running[job]
                left[check_killed(job, job.kill())] += 1
        time.sleep(0.002)
    print(dict(left))
    assert left.total() == KILLS
    assert left["a journal"] > 0
    assert any("Parquet" in files for files in left)


def check_killed(job, death):
    assert job.code == -signal.SIGKILL, job.stderr
    files = list(job.folder.glob("logs/memprof/*/rank=0/*"))
    empty = [file for file in files if file.suffix == ".log" and file.stat().st_size == 0]
    if files == empty:
        assert job.said("began") == []
        return "nothing yet"
    report = merge_here(job.folder)
    assert len(report["warnings"]) == len(empty), report["warnings"]
    stages = report["ranks"][0]["stages"]
    assert len(stages) - len(job.said("began")) in (0, 1)
    assert {stage["status"] for stage in stages[:-1]} <= {"finished"}
    assert stages[-1]["status"] in ("finished", "unfinished")
    assert_recent(job, report, death)
    if report["ranks"][0]["steps"] >= 12:
        assert_names_the_leak(report)
    kinds = {".log": "a journal", ".parquet": "Parquet", ".tmp": "half a table"}
    return " and ".join(
        name for suffix, name in kinds.items() if any(file.suffix == suffix for file in files)
    )
