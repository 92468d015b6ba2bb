"""Searches of Python's objects hold the job up briefly, however many there are."""

import pytest
from forked import Job, merge_here
from product import SCENARIOS, device, line_of

STEPS = 80
MAX_PAUSE_S = 0.5
# The second is past what is listed whole.
MANY, TOO_MANY = 1_000_000, 3_000_000
KNOT = line_of(SCENARIOS / "many_objects.py", "knot")


def run(folder, function, count, age):
    job = Job(folder, f"many_objects.{function}", count, age, STEPS).finish()
    (steps,) = job.said("steps")
    assert max(steps) < MAX_PAUSE_S
    report = merge_here(folder)
    (finding,) = [each for each in report["findings"] if each["code"] in ("leak", "reference-cycle")]
    assert finding["stack"][0]["line"] == KNOT
    return len(job.said("pass")), report, finding, " ".join(report["ranks"][0]["notes"])


@pytest.mark.parametrize(("count", "age", "whole_passes"), [(MANY, "old", 1), (TOO_MANY, "young", 0)])
def test_a_cycle_is_searched_for_once_and_named(tmp_path, count, age, whole_passes):
    passes, _, finding, notes = run(tmp_path, "fit", count, age)
    assert (finding["code"], finding["holder"]) == ("reference-cycle", "Knot")
    assert "holder" not in notes
    assert passes == whole_passes


def test_an_old_cycle_among_too_many_objects_keeps_its_line_and_gets_a_note(tmp_path):
    _, _, finding, notes = run(tmp_path, "fit", TOO_MANY, "old")
    assert finding["holder"] is None
    assert "A holder may be missing: the process has too many Python objects" in notes


def test_a_script_among_too_many_objects_has_its_model_found_by_its_variables(tmp_path):
    _, report, _, notes = run(tmp_path, "script", TOO_MANY, "young")
    assert report["ranks"][0]["steps"] == STEPS
    assert device(report)["peak"]["by_category"]["parameters"] == (8 * 8 + 8) * 4
    assert "near one of the script's variables" in notes
