"""Two nodes on loopback. Each step keeps 4 MiB on rank 0 and 8 MiB on rank 1, on one line."""

import shutil

import pytest
from deaths import JOBS
from forked import Job, merge_here, nodes
from product import MIB, device, free_port, row_at


def assert_whole(report, steps):
    assert (report["run"]["world_size"], report["run"]["missing_ranks"], report["warnings"]) == (2, [], [])
    assert [(rank["status"], rank["steps"]) for rank in report["ranks"]] == [("finished", steps)] * 2
    assert row_at(report["imbalance"]["by_line"], JOBS, "leak")["bytes"] == steps * 4 * MIB


def test_torchrun_with_a_shared_folder(tmp_path):
    arguments = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    logs = tmp_path / "logs"
    agents = [
        Job(tmp_path / str(rank), "jobs.torchrun", [*arguments, f"--node-rank={rank}"], logs)
        for rank in (0, 1)
    ]
    for agent in agents:
        agent.finish()
    assert len(list(tmp_path.glob("logs/memprof/*"))) == 1
    assert_whole(merge_here(tmp_path), 12)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each node's own log folder."""
    places = [tmp_path_factory.mktemp("node") for _ in range(2)]
    return [job.finish().folder / "logs" for job in nodes(places, "jobs.leak", 10)]


@pytest.mark.parametrize("names", [("all", "all"), ("nœud 0", "nœud 1/version_3")])
def test_a_folder_each_copied_together(folders, tmp_path, names):
    for folder, name in zip(folders, names, strict=True):
        shutil.copytree(folder, tmp_path / name, dirs_exist_ok=True)
    report = merge_here(tmp_path)
    assert_whole(report, 10)
    assert report["run"]["other_runs"] == []


def test_a_node_that_was_copied_twice_counts_once(folders, tmp_path):
    for number, folder in enumerate([*folders, folders[1]]):
        shutil.copytree(folder, tmp_path / str(number))
    assert_whole(merge_here(tmp_path), 10)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_node_that_was_not_copied_is_missing(folders, rank):
    report = merge_here(folders[rank])
    assert (report["run"]["missing_ranks"], report["imbalance"]) == ([1 - rank], None)
    assert device(report)["peak"]["bytes"] // MIB == 10 * 4 * (rank + 1)


def test_ranks_of_unequal_length(tmp_path):
    for job in nodes([tmp_path / "0", tmp_path / "1"], "jobs.uneven"):
        job.finish()
    report = merge_here(tmp_path)
    stages = [(stage["status"], stage["steps"]) for rank in report["ranks"] for stage in rank["stages"]]
    assert (stages, report["warnings"]) == ([("finished", 3), ("finished", 7)], [])


def test_jobs_that_start_together_with_one_seed_and_one_folder_do_not_mix(tmp_path):
    logs = tmp_path / "logs"
    pairs = [nodes([tmp_path / f"{n}a", tmp_path / f"{n}b"], "jobs.leak", n, 0, logs) for n in (5, 6)]
    for job in [*pairs[0], *pairs[1], Job(tmp_path / "alone", "jobs.leak", 7, 0, logs)]:
        job.finish()
    reports = [merge_here(logs, "--run", run.name) for run in logs.glob("memprof/*")]
    five, six, seven = sorted(reports, key=lambda report: report["ranks"][0]["steps"])
    assert_whole(five, 5)
    assert_whole(six, 6)
    assert [rank["steps"] for rank in seven["ranks"]] == [7]
