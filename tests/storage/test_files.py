"""What is on disk: for other tools, and after a kill."""

import re
import time

import duckdb
import planted
import pyarrow.dataset
import pyarrow.parquet as pq
from product import MIB, ROOT, SCENARIOS, assert_peak_adds_up, cli, device, merge, row_at, start


def test_pyarrow_and_duckdb_read_every_table_and_the_format_page_names_every_column(
    tmp_path, monkeypatch, fake_nvml_library
):
    monkeypatch.setenv("LIGHTNING_MEMPROF_NVML_LIBRARY", str(fake_nvml_library))
    planted.trainer(tmp_path, profiler="memlab").fit(planted.Tiny(), planted.loader())
    (run,) = tmp_path.glob("memprof/*")
    page = (ROOT / "docs/reference/format.md").read_text()
    files = sorted(run.glob("rank=0/*"))
    assert len(files) >= 14
    for file in files:
        name = re.fullmatch(r"(\w+)-000-00000\.parquet", file.name)[1]
        metadata = pq.read_metadata(file)
        assert metadata.metadata[b"memprof.format_version"] == b"1"
        assert metadata.row_group(0).column(0).compression == "ZSTD"
        rows = (
            pyarrow.dataset.dataset([file], partitioning="hive", partition_base_dir=str(run))
            .to_table()
            .to_pylist()
        )
        query = duckdb.execute(
            "from read_parquet(?, hive_partitioning = true)", [f"{run}/*/{name}-*.parquet"]
        )
        columns = [column for column, *_ in query.description]
        assert [dict(zip(columns, row, strict=True)) for row in query.fetchall()] == rows
        assert {(row["rank"], row["segment"]) for row in rows} == {(0, 0)}
        assert [word for word in (name, *columns) if f"`{word}`" not in page] == []
    highest = duckdb.execute(
        "select max(peak_bytes) from read_parquet(?) where not sampled", [f"{run}/*/phases-*.parquet"]
    )
    assert highest.fetchone() == (device(merge(tmp_path))["peak"]["bytes"],)


def test_the_query_on_the_format_page_runs(tmp_path, monkeypatch):
    planted.trainer(tmp_path / "logs").fit(planted.Tiny(), planted.loader())
    monkeypatch.chdir(tmp_path)
    queries = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/reference/format.md").read_text(), re.DOTALL)
    assert queries
    for query in queries:
        assert duckdb.execute(query).fetchall()


def test_a_running_job_and_a_killed_one_are_read_from_the_journal(tmp_path):
    job = start("killed.py", tmp_path)
    try:
        assert job.stdout.readline() == "hanging\n"
        time.sleep(2.5)
        running = merge(tmp_path)
    finally:
        job.kill()
        job.communicate()
    assert [file.suffix for file in tmp_path.glob("memprof/*/rank=0/*")] == [".log"]
    for report in (running, merge(tmp_path)):
        (rank,) = report["ranks"]
        assert (rank["status"], rank["steps"], report["warnings"]) == ("unfinished", 5, [])
        peak = device(report)["peak"]
        assert (peak["step"], peak["phase"]) == (5, "forward")
        assert row_at(peak["by_line"], SCENARIOS / "killed.py", "leak")["bytes"] == 24 * MIB
        assert row_at(peak["by_line"], SCENARIOS / "killed.py", "last straw")["bytes"] == 256 * MIB
        assert_peak_adds_up(peak)
    text = cli("merge", tmp_path).stdout
    assert "did not finish" in text
    assert "torch.empty(256 << 20" in text
