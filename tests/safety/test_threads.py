"""The job's other threads never stop the recording, and the recording never crashes them."""

import pytest
from forked import Job, merge_here
from product import run
from verdicts import found

STEPS = 30
PLACES = [
    "batch deque",
    "batch dict",
    "bounded deque",
    "optimizer state",
    "buffers",
    "submodules",
    "sys.modules",
]


@pytest.mark.parametrize("place", PLACES)
def test_a_container_may_change_while_it_is_read(tmp_path, place):
    job = Job(tmp_path, "threaded.changing", place).finish()
    assert job.said("warning") == []
    report = merge_here(tmp_path)
    assert (report["ranks"][0]["status"], report["ranks"][0]["steps"]) == ("finished", STEPS)
    assert "model.kept[*]" in [finding["holder"] for finding in report["findings"]]


def test_no_thread_runs_while_a_walk_refers_to_its_objects(tmp_path):
    """The collector is off for just as long as a walk lasts."""
    assert Job(tmp_path, "threaded.resizing").finish().said("unharmed") == [[True, [True]]]
    for code in ("leak", "host-leak"):
        assert found(merge_here(tmp_path), code)["holder"].startswith("copyreg.dispatch_table[*]")


def test_python_may_end_around_an_open_recording_and_its_daemon_thread(tmp_path):
    # Python then overwrites what it frees, so that reading a freed thread state crashes.
    run("record_left_open.py", tmp_path, env={"PYTHONMALLOC": "debug"})
    (stage,) = merge_here(tmp_path)["ranks"][0]["stages"]
    assert stage["status"] == "unfinished"
    assert "while record() was open" in stage["error"]
