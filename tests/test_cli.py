"""The command, on what people hand it."""

import json
import os
import shutil
import subprocess
import sys

import planted
import pytest
from product import TESTS, cli, device, merge


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    planted.trainer(folder).fit(planted.Tiny(), planted.loader())
    return folder


@pytest.fixture
def logs(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "mes résultats")


def test_the_json_has_the_promised_keys(recorded):
    report = merge(recorded)
    assert report["schema"] == 1
    assert (report["imbalance"], report["findings"]) == (None, [])
    cpu = device(report)
    for value, keys in [
        (report["run"], "id world_size missing_ranks"),
        (report["ranks"][0], "rank status steps devices"),
        (cpu, "device source peak phases lines transfers traffic ledger"),
        (cpu["peak"], "bytes step phase by_category by_line by_module"),
        (cpu["peak"]["by_line"][0], "file line label bytes"),
        (cpu["peak"]["by_module"][0], "module bytes"),
        (cpu["phases"]["forward"], "peak_bytes net_bytes"),
        (cpu["lines"][0], "file line allocated_bytes freed_bytes net_bytes peak_bytes held_peak_bytes"),
    ]:
        assert value.keys() >= set(keys.split())


def test_any_folder_above_or_inside_the_run_will_do(logs, tmp_path):
    (rank,) = logs.glob("memprof/*/rank=0")
    (tmp_path / "link").symlink_to(rank)
    (logs / "loop").symlink_to(logs)
    (rank / "notes.txt").write_text("mine")
    expected = merge(logs)
    for folder in (tmp_path, f"{logs}/", logs / "memprof", rank.parent, rank, tmp_path / "link"):
        assert merge(folder) == expected


@pytest.mark.parametrize("command", ["merge", "list", "lines", "traffic"])
@pytest.mark.parametrize("kind", ["empty", "absent", "file", "foreign"])
def test_a_wrong_folder_says_what_was_looked_for(tmp_path, command, kind):
    folder = tmp_path / "logs"
    if kind == "file":
        folder.touch()
    elif kind != "absent":
        folder.mkdir()
    if kind == "foreign":
        (folder / "rank=0").mkdir()
        (folder / "rank=0" / "part-0-1.parquet").touch()
    done = cli(command, folder, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert str(folder) in done.stderr
    assert "memprof/<run id>" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["merge", "--run", "1999"], "1999"),
        (["merge", "--rank", "3"], "no rank 3"),
        (["merge", "--format", "xml"], "json"),
        (["merge", "--output", "/nowhere/report.txt"], "/nowhere/report.txt"),
        (["lines", "--device", "cuda:1"], "It has: cpu"),
        (["lines", "--device", "gpu"], "cuda:N"),
    ],
)
def test_bad_usage_exits_with_two(recorded, arguments, message):
    done = cli(*arguments, recorded, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_output_goes_to_the_file(recorded, tmp_path):
    assert cli("merge", recorded, "--format", "json", "--output", tmp_path / "report.json").stdout == ""
    assert json.loads((tmp_path / "report.json").read_text()) == merge(recorded)


def test_each_damaged_or_missing_file_is_named_and_the_rest_is_reported(logs):
    peak = device(merge(logs))["peak"]["bytes"]
    for file in logs.glob("memprof/*/rank=0/*"):
        whole = file.read_bytes()
        for harm in (lambda file=file, whole=whole: file.write_bytes(whole[: len(whole) // 2]), file.unlink):
            harm()
            done = cli("merge", logs, "--format", "json")
            assert file.name in done.stderr
            assert device(json.loads(done.stdout))["peak"]["bytes"] == peak
            cli("merge", logs, "--rank", 0)
        file.write_bytes(whole)


def test_a_run_with_nothing_readable_exits_with_two(logs):
    for file in logs.glob("memprof/*/rank=0/*"):
        file.write_bytes(bytes(100))
    done = cli("merge", logs, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "phases-000-00000.parquet is damaged" in done.stderr


def test_a_closed_pipe_ends_quietly(recorded):
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "lightning_memprof", "merge", recorded]
    done = subprocess.run(command, stdout=write, stderr=subprocess.PIPE, cwd=TESTS, check=False)
    os.close(write)
    assert (done.returncode, done.stderr) == (0, b"")
