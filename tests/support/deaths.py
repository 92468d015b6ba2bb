"""What must be true of the report on a job of tests/support/scenarios/jobs.py, however it ended."""

from product import MIB, SCENARIOS, assert_peak_adds_up, device, line_of, row_at

JOBS = SCENARIOS / "jobs.py"


def assert_recent(job, report, death, rank=0, within=2):
    """A step that was done `within` seconds of the death may be lost, and no other."""
    times = job.said("step")
    # The recorder hears of a step's end just before the job says so.
    assert sum(time < death - within for time in times) <= report["ranks"][rank]["steps"] <= len(times) + 1
    peak = device(report, rank)["peak"] if report["ranks"][rank]["devices"] else None
    if steps := report["ranks"][rank]["steps"]:
        assert_peak_adds_up(peak)
        each = (rank + 1) * 4 * MIB
        assert row_at(peak["by_line"], JOBS, "leak")["bytes"] in [
            each * (steps + more) for more in (-1, 0, 1)
        ]


def assert_names_the_leak(report, ranks=(0,)):
    leaks = [finding for finding in report["findings"] if finding["code"] == "leak"]
    assert {(leak["stack"][0]["file"], leak["stack"][0]["line"]) for leak in leaks} == {
        (str(JOBS), line_of(JOBS, "leak"))
    }
    assert sorted(rank for leak in leaks for rank in leak["ranks"]) == list(ranks)
