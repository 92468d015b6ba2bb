"""`watch`, and what `merge` says of a job that has not ended."""

import re
import shutil
import time

import pytest
from forked import Job, merge_here, nodes, until
from product import cli, start_python
from terminal import Screen, on_terminal


def rank_row(text, rank):
    """Its step, and its tensors in MiB."""
    row = re.search(rf"^[> ] {rank} +(\d+) +\w+ +\d+ s ago +([\d.]+) MiB", text, re.MULTILINE)
    return row and (int(row[1]), float(row[2]))


def test_a_running_job_on_a_terminal(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    with on_terminal("watch", logs) as (process, read):
        screen = Screen(read.descriptor)
        screen.until(lambda text: "Waiting for a recording" in text)
        jobs = nodes([tmp_path / "0", tmp_path / "1"], "jobs.leak", 200, 0.25, logs)
        try:
            text = screen.until(lambda text: "warning: leak on ranks 0-1: model.kept[*]" in text)
            assert re.search(
                r"Lines that hold rank 0's peak.*\n.* MiB +scenarios/jobs.py:\d+ +self.kept", text
            )
            for rank, each in (0, 4), (1, 8):
                step, tensors = rank_row(text, rank)
                assert tensors // each == pytest.approx(step, abs=1)
            assert re.search("[▁-▇]+█", text)
            ended, now = len(jobs[0].said("step")), time.monotonic()
            screen.until(lambda text: rank_row(text, 0)[0] >= ended - 1)
            assert time.monotonic() - now < 2.5
            screen.press(b"\x1b[B")
            screen.until(lambda text: "Lines that hold rank 1's peak" in text and "> 1" in text)
            assert re.search(r"did not finish yet \(running, written \d s ago\)", cli("merge", logs).stdout)
            assert " running " in cli("list", logs).stdout
        finally:
            for job in jobs:
                job.kill()
        screen.until(lambda text: "killed" in text)
        screen.press(b"q")
        assert (process.wait(30), "\x1b[?1049l" in read()) == (0, True)


def test_anywhere_else_it_prints_lines_until_the_job_has_ended(tmp_path):
    job = Job(tmp_path, "jobs.stages", 16, 0.25, 1)
    until(lambda: any(tmp_path.glob("logs/**/journal-*")))
    watching = start_python("-m", "lightning_memprof", "watch", tmp_path / "logs")
    job.finish()
    lines = watching.communicate(timeout=60)[0].splitlines()
    assert (watching.returncode, any("\x1b" in line for line in lines)) == (0, False)
    assert len([line for line in lines if line.startswith("warning: leak on rank 0")]) == 1
    assert len([line for line in lines if re.match(r"rank 0: step \d+, \w+, tensors ", line)]) >= 2
    assert any(line.endswith("1 rank, test") for line in lines)
    assert any("finished" in line for line in lines[-2:])


def test_a_job_that_was_killed_is_not_called_running(tmp_path):
    job = Job(tmp_path, "jobs.leak", 200, 0.1)
    until(lambda: (report := merge_here(tmp_path)) and report["ranks"][0]["steps"])
    assert merge_here(tmp_path)["ranks"][0]["stages"][0]["running"] is True
    job.kill()
    assert merge_here(tmp_path)["ranks"][0]["stages"][0]["running"] is False
    assert "Rank 0 did not finish (killed), last seen" in cli("merge", tmp_path).stdout


def test_a_folder_that_is_not_there_is_bad_usage(tmp_path):
    assert cli("watch", tmp_path / "nowhere", check=False).returncode == 2


def test_a_log_folder_that_is_moved_keeps_its_recording(tmp_path):
    job = Job(tmp_path, "jobs.leak", 20, 0.05)
    job.wait_for("step", 2)
    shutil.move(tmp_path / "logs", tmp_path / "moved")
    assert job.finish().said("warning") == []
    assert f"merge {tmp_path / 'moved'}" in job.stderr
    (rank,) = merge_here(tmp_path / "moved")["ranks"]
    assert (rank["status"], rank["steps"], list(tmp_path.glob("**/journal-*"))) == ("finished", 20, [])
