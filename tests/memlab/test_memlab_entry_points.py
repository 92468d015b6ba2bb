"""The decorators, the magics, and the tracer on each Python."""

import re
import subprocess
import sys

import pytest
import torch
from interpreters import find
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from product import MIB, SCENARIOS, run
from traitlets.config import Config

from lightning_memprof import memlab
from lightning_memprof._probes import line_tracer
from lightning_memprof.memlab.utils import readable_size

NET = re.compile(r"(\S+) +\d+ +return torch")


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"])
def test_the_tracer_sees_each_line_and_leaves_other_tracers_theirs(version):
    command = [find(version), SCENARIOS / "line_tracing.py", line_tracer.__file__]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.stderr, done.stdout) == ("", "ok\n")


def test_profile_prints_at_exit_even_when_interrupted():
    done = run("profile_at_exit.py", check=False)
    assert done.stderr.endswith("KeyboardInterrupt\n")
    assert re.findall("## (.*)", done.stdout) == ["kept"]
    assert NET.findall(done.stdout) == ["+6.00M"]


@pytest.fixture
def shared_profiler():
    before = sys.gettrace()
    memlab.set_target_gpu("cpu")
    yield
    memlab.clear_global_line_profiler()
    memlab.set_target_gpu(0)
    assert sys.gettrace() is before


def test_profile_every_prints_the_figures_so_far(shared_profiler, capsys):
    class Net(torch.nn.Module):
        @memlab.profile_every(2)
        def forward(self, size):
            return torch.empty(size * MIB, dtype=torch.uint8)

    net = Net()
    assert [net(size).numel() // MIB for size in (1, 2, 3, 4, 5)] == [1, 2, 3, 4, 5]
    memlab.clear_global_line_profiler()
    net(6)
    assert NET.findall(capsys.readouterr().out) == ["+3.00M", "+10.00M", "+6.00M"]


def test_profile_every_can_be_off_and_explains_bad_input():
    assert memlab.profile_every(enable=False)(find) is find
    with pytest.raises(TypeError, match=r"write @profile_every\(N\)"):
        memlab.profile_every(find)
    with pytest.raises(ValueError, match="at least 1"):
        memlab.profile_every(0)
    with pytest.raises(ValueError, match="is not a column"):
        memlab.profile(find, columns=["peak"])


def test_sizes_are_spelt_as_pytorch_memlab_spells_them():
    sizes = (0, 1023, 1024, -4 * MIB, 1.5 * 2**30, 2**62, float("nan"))
    assert list(map(readable_size, sizes)) == [
        "0.00B",
        "1023.00B",
        "1.00K",
        "-4.00M",
        "1.50G",
        "4096.00P",
        "",
    ]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    main = sys.modules["__main__"]
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell(config=config, ipython_dir=str(tmp_path_factory.mktemp("ipython")))
    cell = "def make(size, note=''):\n    return torch.empty(size << 20, dtype=torch.uint8)"
    shell.run_cell(f"%load_ext lightning_memprof\nimport torch\n{cell}").raise_error()
    yield shell
    sys.modules["__main__"] = main


def test_mlrun_runs_its_statement_as_written(shell):
    table = shell.run_cell("%mlrun -f make -g cpu note = 'a  -r {b}'; kept = make(4 -1, note) -c hits").result
    assert shell.user_ns["note"] == "a  -r {b}"
    assert [(row["net_bytes"], row["hits"]) for row in table.rows] == [(0, 1), (3 * MIB, 1)]
    shown, _ = shell.display_formatter.format(table)
    assert "+3.00M</td>" in shown["text/html"]
    assert "def make(size, note=''):" in shown["text/plain"]


def test_mlruns_flags(shell, tmp_path):
    shell.user_ns["folder"] = tmp_path
    flags = '--function=make --gpu cpu -D -c allocated_bytes.all.allocated -T "{folder}/a b.txt"'
    assert shell.run_line_magic("mlrun", f"{flags} -q make(2)") is None
    text = (tmp_path / "a b.txt").read_text()
    assert (NET.findall(text), "active_bytes" in text) == (["2.00M"], False)
    profiler = shell.run_line_magic("mlrun", "-rf make -g cpu make(5)")
    assert (type(profiler), profiler.enabled) == (memlab.LineProfiler, False)
    assert profiler.display().rows[1]["net_bytes"] == 5 * MIB


def test_a_cell_can_define_the_function_that_it_profiles(shell):
    cell = "def twice():\n    return make(1), make(1)\npair = twice()\n"
    table = shell.run_cell_magic("mlrun", "-f twice -f make -g cpu", cell)
    assert [(row["code"].strip(), row["net_bytes"]) for row in table.rows if row["net_bytes"]] == [
        ("return make(1), make(1)", 2 * MIB),
        ("return torch.empty(size << 20, dtype=torch.uint8)", 2 * MIB),
    ]


def test_a_statement_that_raises_still_shows_its_table(shell, capsys):
    with pytest.raises(ZeroDivisionError):
        shell.run_line_magic("mlrun", "-f make -g cpu make(2).numel() / 0")
    assert NET.findall(capsys.readouterr().out) == ["+2.00M"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-f absent make(1)", "Could not find the function 'absent'"),
        ("-f make", "Write `%mlrun -f FUNCTION STATEMENT`"),
        ("make(1)", "Write `%mlrun -f FUNCTION STATEMENT`"),
        ("-f make -z make(1)", "-z is not a flag"),
        ("-f make -c peak make(1)", "'peak' is not a column"),
        ("-f make -g 99 make(1)", "there is no GPU 99"),
    ],
)
def test_mlrun_explains_bad_usage(shell, line, message):
    with pytest.raises(UsageError, match=message):
        shell.run_line_magic("mlrun", line)
