"""Under a limit on memory, a job is never ended by an allocation or a thread of ours."""

import os

import pytest
from forked import Job, merge_here
from product import MIB

STEPS = 6
# How many limits to try, from 20 MiB up. Our tables double several times in that range.
LIMITS = int(os.environ.get("LIMITS", 5))
AT_ONCE = 5


def sweep(folder, function, name, limits):
    for first in range(0, len(limits), AT_ONCE):
        some = limits[first : first + AT_ONCE]
        running = [Job(folder / str(limit), f"starved.{function}", name, limit) for limit in some]
        yield from (job.finish() for job in running)


def codes(job):
    return [finding["code"] for finding in merge_here(job.folder)["findings"]]


@pytest.mark.parametrize("function", ["in_a_step", "around_the_fit"])
@pytest.mark.parametrize("name", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_a_job_that_fills_its_limit_and_catches_the_error_goes_on(tmp_path, function, name):
    limits = [20 + 240 * number / LIMITS for number in range(LIMITS)]
    diagnosed = 0
    for job in sweep(tmp_path, function, name, limits):
        assert job.said("caught") == [None]
        assert len(job.said("step")) == (STEPS if function == "in_a_step" else 3)
        # The job also leaks, which may be worth a warning of its own.
        assert sum("job go" in message for _, message in job.said("warning")) <= 1
        diagnosed += "oom" in codes(job)
    # The others ran out just as one of our tables had doubled.
    assert diagnosed >= LIMITS / 2


def test_a_job_at_its_limit_waits_for_nothing_and_gets_its_summary(tmp_path):
    job = Job(tmp_path, "starved.with_a_long_trace").finish()
    assert job.said("caught") == [None]
    assert [message for _, message in job.said("warning") if "job go" in message] == []
    assert "lightning-memprof merge" in job.stderr
    assert "oom" in codes(job)


def test_reports_in_the_process_do_not_enlarge_the_reserve(tmp_path):
    (grown,) = Job(tmp_path, "starved.keeps_reports").finish().said("grown")
    # Any stage takes 16 MiB. Counting the reports would add 70 more.
    assert grown < 32 * MIB


def test_a_job_with_no_room_for_a_recording_trains_without_one(tmp_path):
    warnings = []
    for job in sweep(tmp_path, "from_the_start", "RLIMIT_AS", [4, 12, 20, 30, 44, 50, 60, 500]):
        assert job.said("trained") == [STEPS]
        warnings.append([message for _, message in job.said("warning")])
    assert max(map(len, warnings)) == 1
    assert "so near its limit on memory" in warnings[0][0]
    assert warnings[-1] == []


def test_the_recording_goes_on_when_no_thread_can_be_started(tmp_path):
    job = Job(tmp_path, "starved.no_more_threads").finish()
    assert job.said("warning") == []
    assert "leak" in codes(job)
