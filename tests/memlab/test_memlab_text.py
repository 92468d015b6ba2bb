"""What LineProfiler prints: its table, and what it says of bad input and of missing figures."""

import io

import pytest
import torch
from line_figures import NET, PEAK, column, on_cpu, peaks, straight, take
from product import line_of

from lightning_memprof._probes import selfcheck
from lightning_memprof.memlab import LineProfiler, _targets

pytestmark = pytest.mark.usefixtures("no_garbage_is_released_meanwhile")


def test_the_text_has_pytorch_memlabs_layout():
    def work():  # work
        # No figures here.
        kept = take(4)
        del kept

    with on_cpu(work) as profiler:
        work()
    stream, first = io.StringIO(), line_of(__file__, "work")
    profiler.print_stats(
        columns=["allocated_bytes.all.allocated", "reserved_bytes.all.peak", NET], stream=stream
    )
    assert stream.getvalue().splitlines() == [
        f"## {work.__qualname__}",
        "",
        "allocated_bytes reserved_bytes net_bytes line  code",
        "            all            all",
        "      allocated           peak",
        f"          0.00B              -     0.00B {first:4}      def work():  # work ".rstrip(),
        f"                                         {first + 1:4}          # No figures here.",
        f"          4.00M              -    +4.00M {first + 2:4}          kept = take(4)",
        f"          0.00B              -    -4.00M {first + 3:4}          del kept",
        "",
        "1 call, measured on cpu.",
        "No reserved_bytes.all.peak: the CPU has no such figure.",
    ]


def test_source_stays_text(tmp_path):
    script, names = tmp_path / "script.py", {}
    script.write_text("def work():\n    return '<script>&\x1b[2J'\n")
    exec(compile(script.read_text(), script, "exec"), names)
    with on_cpu(names["work"]) as profiler:
        names["work"]()
    script.write_text("edited later\n")
    assert "return '<script>&\\x1b[2J'" in str(profiler.display())
    assert "&lt;script&gt;&amp;\\x1b[2J" in profiler.display()._repr_html_()


def test_a_function_without_source_still_has_figures():
    names = {"take": take}
    exec("def work():\n    take(3)", names)
    with on_cpu(names["work"]) as profiler:
        names["work"]()
    assert peaks(profiler, "work") == [0, 3]


def test_any_iterable_chooses_the_functions_to_show():
    with on_cpu(straight, take) as profiler:
        straight()
    for chosen in (iter([take]), {"take": None}.keys()):
        assert {row["function"] for row in profiler.display(chosen).rows} == {"take"}


def test_bad_input_is_explained():
    with pytest.raises(ValueError, match=r"'active_bytes\.peak' is not a column"):
        on_cpu(straight).display(columns=["active_bytes.peak"])
    with pytest.raises(ValueError, match=r"is not being profiled\. These are: straight"):
        on_cpu(straight).display(take)
    with pytest.raises(ValueError, match="there is no GPU 99"):
        LineProfiler(target_gpu=99)
    with pytest.raises(ValueError, match="'gpu' is not a device"):
        LineProfiler(target_gpu="gpu")
    with pytest.raises(ValueError, match="not on meta"):
        LineProfiler(target_gpu="meta")
    with pytest.raises(TypeError, match="not None"):
        LineProfiler(target_gpu=None)
    with pytest.warns(UserWarning, match="is not a Python function"):
        on_cpu(torch.relu)


def test_without_the_tap_the_cpu_has_no_figures_and_says_why(monkeypatch):
    monkeypatch.setattr(
        selfcheck, "obstacles", lambda: selfcheck.Obstacles("it is missing", None, None, None)
    )
    with on_cpu(straight) as profiler:
        straight()
    assert column(profiler, straight, PEAK) == column(profiler, straight, NET) == [None] * 7
    assert "net_bytes: it is missing." in str(profiler.display())


@pytest.mark.expects_fault
def test_a_fault_of_ours_stops_the_profiler_and_not_the_job(monkeypatch, caplog):
    monkeypatch.setattr(_targets.Gauge, "read", lambda _: 1 / 0)
    with on_cpu(straight) as profiler:
        assert straight()[1] == straight()[1] == 1
    assert caplog.text.count("division by zero") == 1
    assert "Calls may be missing: the profiler stopped: division by zero." in str(profiler.display())
