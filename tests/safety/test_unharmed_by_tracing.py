"""A job whose host memory grows is searched and traced, and does not notice."""

import pytest
from forked import Job, merge_here
from product import SCENARIOS, line_of
from verdicts import assert_at, only_warning

SOURCE = SCENARIOS / "hoarding.py"
TRACED = SCENARIOS / "traced.py"


def seen_by(tool, folder):
    (seen,) = Job(folder, "traced.beside", tool).finish().said("seen")
    assert_at(only_warning(merge_here(folder), "host-leak"), SOURCE, "arrays")
    return seen


def test_the_jobs_own_tracer_sees_every_line(tmp_path):
    assert seen_by("tracer", tmp_path) == [True, [100, 100, 100]]


def test_coverage_goes_on_measuring(tmp_path):
    assert {line_of(SOURCE, "arrays"), line_of(SOURCE, "after the fit")} <= set(seen_by("coverage", tmp_path))


def test_tracemalloc_goes_on_tracing(tmp_path):
    is_tracing, peak_mebibytes = seen_by("tracemalloc", tmp_path)
    # The model has a buffer of 100 MiB besides what it gathers.
    assert (is_tracing, peak_mebibytes) == (True, pytest.approx(200, rel=0.15))


def test_a_list_that_is_being_watched_is_released_when_the_job_lets_go(tmp_path):
    assert Job(tmp_path, "traced.rebinding").finish().said("outlived") == [False] * 100
    assert only_warning(merge_here(tmp_path), "host-leak")["stack"]


def test_tracing_a_compiled_step_compiles_nothing(tmp_path):
    graphs = Job(tmp_path, "traced.compiled").finish().said("graphs")
    assert graphs[3:] == [2] * 97
    assert_at(only_warning(merge_here(tmp_path), "host-leak"), TRACED, "compiled")


@pytest.mark.parametrize("where", ["step", "helper", "loop"])
def test_an_array_can_be_resized_in_place(tmp_path, where):
    assert Job(tmp_path, "traced.resizing", where).finish().said("mebibytes") == [100]
    leaks = {each["holder"]: each for each in merge_here(tmp_path)["findings"] if each["code"] == "host-leak"}
    assert ("scores" if where == "loop" else "model.scores") in leaks
    if where == "helper":
        assert_at(leaks["model.kept[*]"], TRACED, "resizing")


def test_a_traced_frame_keeps_no_copy_of_its_variables(tmp_path):
    assert Job(tmp_path, "traced.read_locals").finish().said("outlived") == [False]
    assert_at(only_warning(merge_here(tmp_path), "host-leak"), TRACED, "read_locals")
