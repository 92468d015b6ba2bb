"""Two nodes on loopback. Each step keeps 4 MiB on rank 0 and 8 MiB on rank 1, on one line."""

import shutil

import pytest
import torch
from deaths import JOBS
from forked import Job, merge_here, nodes
from product import MIB, device, free_port, row_at

from lightning_memprof._storage import runs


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


def test_a_restart_that_only_one_node_counts_keeps_the_ranks_together(tmp_path):
    arguments = [
        "--nnodes=2",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--max-restarts=1",
    ]
    arguments += ["--local-addr=127.0.0.1", "--monitor-interval=0.1"]
    env, logs = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}, tmp_path / "logs"
    agents = [
        Job(
            tmp_path / str(node),
            "jobs.torchrun",
            [*arguments, f"--rdzv-conf=is_host={node}"],
            logs,
            "fails",
            env=env,
        )
        for node in (1, 0)
    ]
    assert sorted(agent.finish().said("restarts")[-1] for agent in agents) == ["0", "1"]
    assert [len(list(run.iterdir())) for run in logs.glob("memprof/*")] == [2, 2]
    assert_whole(merge_here(logs), 12)


def test_each_attempt_of_a_requeued_slurm_job_has_all_of_its_ranks(tmp_path):
    logs = tmp_path / "logs"
    for attempt, steps in enumerate([5, 7]):
        slurm = {
            "JOB_ID": 7,
            "JOB_NAME": "job",
            "NTASKS": 2,
            "NTASKS_PER_NODE": 1,
            "LOCALID": 0,
            "RESTART_COUNT": attempt,
        }
        shared = {f"SLURM_{name}": str(value) for name, value in slurm.items()}
        shared |= {"MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
        tasks = [
            Job(
                tmp_path / f"{attempt}-{rank}",
                "jobs.leak",
                steps,
                0,
                logs,
                env=shared | dict.fromkeys(["SLURM_PROCID", "SLURM_NODEID"], rank),
            )
            for rank in "01"
        ]
        for task in tasks:
            task.finish()
        assert_whole(merge_here(logs), steps)
    assert len(list(logs.glob("memprof/*"))) == 2


def test_a_store_that_outlives_a_rank_which_never_called(monkeypatch):
    store = torch.distributed.HashStore()
    first = runs.agree(store, "stages", 0, "first")
    monkeypatch.setattr(runs, "_INTERPRETER", "restarted")
    monkeypatch.setenv("GROUP_WORLD_SIZE", "2")
    second = []
    for rank, restarts in (1, "1"), (0, "0"):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", restarts)
        second.append(runs.agree(store, "stages", rank, f"second of {rank}"))
    assert second == [first, first]
