"""`lightning-memprof run` on scripts that know nothing of it."""

import pytest
from product import MIB, SCENARIOS, cli, device, free_port, merge, python, row_at
from verdicts import assert_at, found

SCRIPT = SCENARIOS / "unmodified.py"
RUN = ["-m", "lightning_memprof", "run", "--dir"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]


def test_the_script_is_run_as_python_would_and_its_helpers_are_no_ranks(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.stderr.write('the site is customized')")
    done = python(*RUN, tmp_path, SCRIPT, "exit", "--dir", "--", "-h", check=False, path=[tmp_path])
    assert (done.returncode, done.stdout) == (7, "['exit', '--dir', '--', '-h'] __main__ True\n")
    # The command, the script and its helper.
    assert done.stderr.count("the site is customized") == 3
    (rank,) = merge(tmp_path)["ranks"]
    assert [stage["stage"] for stage in rank["stages"]] == ["script"]
    assert (rank["status"], rank["stages"][0]["error"]) == ("unfinished", "SystemExit: 7")


@pytest.mark.parametrize("ending", ["", "try: sys.exit(3)\nexcept SystemExit: sys.exit(0)"])
def test_an_exit_that_does_not_fail_the_script_leaves_it_finished(tmp_path, ending):
    (tmp_path / "exits.py").write_text(
        "import atexit, contextlib, pickle, sys, threading, torch, weakref\n"
        "assert pickle.loads(pickle.dumps(sys.exit)) is type('A', (), {'exit': sys.exit})().exit\n"
        "def leave(tensor):\n"
        "    global gone; gone = weakref.ref(tensor); sys.exit(3)\n"
        "with contextlib.suppress(SystemExit): leave(torch.ones(1))\n"
        "assert gone() is None\n"
        "threading.Thread(target=sys.exit, args=[3]).start()\n"
        f"atexit.register(sys.exit, 3)\n{ending}"
    )
    python(*RUN, tmp_path, tmp_path / "exits.py")
    assert merge(tmp_path)["ranks"][0]["status"] == "finished"


@pytest.mark.gpu
def test_the_allocator_can_be_configured_after_torch_is_imported(tmp_path):
    (tmp_path / "late.py").write_text(
        "import os, torch\n"
        "os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'max_split_size_mb:64'\n"
        "torch.empty(1, device='cuda')\n"
        "print(torch.cuda.memory_stats()['max_split_size'])"
    )
    assert python(*RUN, tmp_path, tmp_path / "late.py").stdout == f"{64 * MIB}\n"


def test_a_script_may_be_its_own_log_folder(tmp_path):
    (tmp_path / "__main__.py").write_text("import sys; print(sys.argv[1:])")
    assert python(*RUN, tmp_path, tmp_path, "a").stdout == "['a']\n"
    assert python(*RUN, tmp_path, tmp_path, "--", "a").stdout == "['--', 'a']\n"


def test_an_import_hook_of_the_old_kind_does_not_break_torchs_import(tmp_path):
    (tmp_path / "old.py").write_text(
        "import sys, types\n"
        "sys.meta_path.insert(1, types.SimpleNamespace(find_module=lambda *_: None))\n"
        "import torch"
    )
    python(*RUN, tmp_path, tmp_path / "old.py")
    assert merge(tmp_path)["ranks"][0]["status"] == "finished"


def test_a_missing_script_is_bad_usage():
    done = cli("run", "nowhere.py", check=False)
    assert (done.returncode, "there is no script 'nowhere.py'" in done.stderr) == (2, True)
    assert "Leave that word out" in cli("run", "python", "train.py", check=False).stderr


def test_the_post_mortem_follows_the_traceback(tmp_path):
    done = python(*RUN, tmp_path, SCRIPT, "oom", check=False)
    assert done.returncode == 1
    assert 0 <= done.stderr.index("Traceback") < done.stderr.index("error: oom")
    report = merge(tmp_path)
    assert report["ranks"][0]["status"] == "oom"
    assert_at(found(report, "oom"), SCRIPT, "oom")


@pytest.mark.parametrize(
    ("how", "stages"),
    [
        ("ddp", ["script", "fit", "script"]),
        ("plain", ["script"]),
        pytest.param("ddp_spawn", ["fit"], marks=pytest.mark.thorough),
    ],
)
def test_every_rank_is_in_one_run_from_its_first_allocation(tmp_path, how, stages):
    launcher = [*TORCHRUN, "--master-port", free_port()] if how == "plain" else []
    python(*launcher, *RUN, tmp_path, SCRIPT, how)
    report = merge(tmp_path)
    assert (report["run"]["world_size"], report["run"]["other_runs"]) == (2, [])
    for rank in report["ranks"]:
        assert (rank["status"], rank["steps"]) == ("finished", 4)
        assert [stage["stage"] for stage in rank["stages"]] == stages
    if how != "ddp_spawn":
        gap = report["imbalance"]
        assert (gap["max_rank"], round(gap["spread_bytes"] / MIB), gap["since_step"]) == (1, 48, 0)
        assert row_at(gap["by_line"], SCRIPT, "early")["bytes"] == 48 * MIB
    if how == "plain":
        assert "0" in [row["module"] for row in device(report)["peak"]["by_module"]]


def test_the_workers_of_a_plain_spawn_are_the_ranks(tmp_path):
    python(*RUN, tmp_path, SCRIPT, "spawn")
    report = merge(tmp_path)
    assert (report["run"]["world_size"], report["run"]["other_runs"]) == (2, [])
    assert [(rank["status"], rank["steps"]) for rank in report["ranks"]] == [("finished", 4)] * 2
    for rank in (0, 1):
        assert device(report, rank)["peak"]["by_category"]["parameters"] == 513 * 512 * 4
