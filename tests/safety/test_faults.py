"""When the disk, NVML or our own code fails: one clear warning, and the same training."""

from itertools import pairwise

import pytest
from forked import Job, merge_here
from product import MIB, cli, device

STEPS = 140
# A job of tests/support/scenarios/faulty.py, and words of its one warning.
WARNINGS = {
    "full_disk": "No space left on device",
    "full_disk_at_the_start": "No space left on device",
    "full_disk_at_the_end": "No space left on device",
    "stalled_disk_at_the_start": "did not answer for 10 s",
    "stalled_disk_for_good": "is not answering",
    "stalled_disk_that_recovers": "is not answering",
    "deleted_folder": "No such file or directory",
    "hooks_that_do_not_come_off": "it will not close",
    "search_that_does_not_close": "it will not close",
    "hung_nvml": "NVML did not answer within 10 s",
    "lost_gpu": "NVML gave no memory figures",
    "panic_at_the_start": "This is a bug in lightning-memprof",
    "panic_in_a_step": "This is a bug in lightning-memprof",
    "panic_in_our_threads": "This is a bug in lightning-memprof",
    "panic_at_the_end": "This is a bug in lightning-memprof",
}


@pytest.fixture(scope="module")
def ended(tmp_path_factory, fake_nvml_library):
    """They mostly sleep, so all run at once."""
    env = {"LIGHTNING_MEMPROF_NVML_LIBRARY": str(fake_nvml_library), "FAKE_NVML": "none"}
    names = [*WARNINGS, "healthy", "misread_frames", "unseen_allocations"]
    jobs = {name: Job(tmp_path_factory.mktemp(name), f"faulty.{name}", env=env) for name in names}
    yield lambda name: jobs[name].finish()
    for job in jobs.values():
        job.kill()


@pytest.mark.parametrize("fault", WARNINGS)
def test_there_is_one_warning_and_training_is_the_same(ended, fault):
    job = ended(fault)
    ((_, warning),) = job.said("warning")
    assert WARNINGS[fault] in warning
    assert "Traceback" not in job.stderr
    assert job.said("weights") == ended("healthy").said("weights") != []
    assert len(job.said("step")) == STEPS
    # Some of these jobs sleep for 2 s, and a wait for the fault would take 10.
    assert max(later - earlier for earlier, later in pairwise(job.said("step"))) < 8


@pytest.mark.parametrize("fault", ["full_disk", "stalled_disk_for_good", "hung_nvml", "lost_gpu"])
def test_the_warning_comes_while_the_job_is_still_training(ended, fault):
    job = ended(fault)
    assert job.said("warning")[0][0] < job.said("step")[-1]


def test_other_threads_run_while_a_recordings_start_waits_for_the_disk(ended):
    ticks = ended("stalled_disk_at_the_start").said("tick")
    assert ticks[-1] - ticks[0] > 9
    assert max(later - earlier for earlier, later in pairwise(ticks)) < 8


@pytest.mark.parametrize(
    ("fault", "steps"),
    [
        ("full_disk", 20),
        ("full_disk_at_the_end", STEPS - 1),
        ("stalled_disk_for_good", 5),
        ("panic_in_a_step", 20),
        ("panic_in_our_threads", 20),
    ],
)
def test_what_was_written_before_the_fault_is_read(ended, fault, steps):
    report = merge_here(ended(fault).folder)
    (rank,) = report["ranks"]
    assert (rank["status"], rank["steps"], report["warnings"]) == ("unfinished", steps, [])
    assert device(report)["peak"]["bytes"] // MIB == 4 * (steps + 1)


@pytest.mark.parametrize("fault", ["hooks_that_do_not_come_off", "search_that_does_not_close"])
def test_a_fault_in_closing_still_closes_the_recording(ended, fault):
    job = ended(fault)
    (left,) = job.said("left")
    assert [each for each in left if "memprof" in each or "note_collection" in each] == []
    (rank,) = merge_here(job.folder)["ranks"]
    assert (rank["status"], rank["steps"]) == ("finished", STEPS)
    assert list(job.folder.glob("**/journal-*")) == []


def test_rows_dropped_during_a_stall_are_counted_and_shown(ended):
    folder = ended("stalled_disk_that_recovers").folder
    report = merge_here(folder)
    (rank,) = report["ranks"]
    assert (rank["status"], rank["steps"]) == ("finished", STEPS)
    (note,) = [note for note in rank["notes"] if "dropped" in note]
    # 130 steps, or one more, of a thousand planted sites and a few others. 100,000 rows may wait.
    assert 30_000 <= int(note.split()[0]) < 33_000
    assert note in " ".join(cli("merge", folder).stdout.split())
    assert device(report)["peak"]["bytes"] // MIB == 4 * STEPS


@pytest.mark.parametrize("fault", ["hung_nvml", "lost_gpu"])
def test_the_recording_outlives_nvml_and_says_what_it_lacks(ended, fault):
    (rank,) = merge_here(ended(fault).folder)["ranks"]
    assert (rank["status"], rank["steps"]) == ("finished", STEPS)
    assert any(WARNINGS[fault] in note for note in rank["notes"])


def test_a_stack_reader_that_fails_its_check_leaves_sizes_without_lines(ended):
    job = ended("misread_frames")
    peak = device(merge_here(job.folder))["peak"]
    assert peak["bytes"] // MIB == 4 * STEPS
    assert {row["file"] for row in peak["by_line"]} == {None}
    assert "Lines are missing" in job.stderr


def test_a_tap_that_fails_its_check_measures_nothing_and_says_why(ended):
    job = ended("unseen_allocations")
    cpu = device(merge_here(job.folder))
    assert (cpu["source"], cpu["peak"]) == ("counters", None)
    assert "did not see a test allocation" in " ".join(job.stderr.split())
