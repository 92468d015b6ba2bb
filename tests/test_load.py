"""`load()`: findings, tables, and the report in a notebook."""

import shutil
import subprocess
import sys
import time

import browser as browsing
import duckdb
import made_up
import pandas as pd
import planted
import polars as pl
import pyarrow as pa
import pytest
from jupyter_client.manager import run_kernel
from made_up import PEAK, SPIKE
from product import MIB, TESTS, cli, merge, table

import lightning_memprof


class Leaky(planted.Tiny):
    def training_step(self, batch, batch_idx):
        self.kept.append(self.layer.weight.new_ones(MIB))  # leak
        return super().training_step(batch, batch_idx)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    planted.trainer(folder).fit(Leaky(), planted.loader(40))
    return folder


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    """Its files are journals, as those of a job that was killed are."""
    return made_up.job(tmp_path_factory.mktemp("gpus"), ranks=3, steps=9)


def test_the_report_is_the_commands(recorded):
    report = lightning_memprof.load(recorded)
    assert report.to_dict() == merge(recorded)
    assert report.run_id == next(recorded.glob("memprof/*")).name
    assert f"{report}\n" == cli("merge", recorded).stdout
    assert report.to_html() == cli("merge", recorded, "--format", "html").stdout


def test_every_table_is_its_files_with_a_rank(recorded):
    tables = lightning_memprof.load(recorded).tables
    assert {file.name.split("-")[0] for file in recorded.glob("**/*.parquet")} < set(tables)
    for name, found in tables.items():
        rows = [{"rank": 0} | row for row in table(recorded, name)]
        assert pa.table(found).to_pylist() == pl.DataFrame(found).to_dicts() == rows
        assert len(found) == len(rows)
    assert "used_bytes" in pa.table(tables["gpu_samples"]).column_names


def test_pandas_polars_and_duckdb_take_the_tables(gpus):
    phases = lightning_memprof.load(gpus).tables["phases"]
    expected = {0: PEAK, 1: PEAK + 1024, 2: PEAK + 2048 + SPIKE}
    assert pd.DataFrame.from_arrow(phases).groupby("rank").peak_bytes.max().to_dict() == expected
    assert dict(pl.DataFrame(phases).group_by("rank").agg(pl.max("peak_bytes")).rows()) == expected
    assert dict(duckdb.sql("select rank, max(peak_bytes) from phases group by rank").fetchall()) == expected
    assert repr(phases).startswith("<Table phases: 162 rows of rank, segment, step, ")


def test_a_running_job_has_one_row_for_each_key_of_a_table_whose_last_wins(tmp_path):
    seen = []

    class Model(planted.Tiny):
        def on_train_epoch_end(self):
            # Two flushes go by, each with a row of progress.
            time.sleep(2.2)
            seen.extend(pa.table(lightning_memprof.load(tmp_path).tables["progress"]).to_pylist())

    planted.trainer(tmp_path).fit(Model(), planted.loader())
    assert [(row["status"], row["finished_steps"]) for row in seen] == [("unfinished", 4)]


def test_it_imports_no_heavy_package(recorded):
    script = (
        "import sys, lightning_memprof\n"
        "report = lightning_memprof.load(sys.argv[1])\n"
        "report.tables['phases'].__arrow_c_stream__(), report._repr_html_(), repr(report)\n"
        "print({'torch', 'lightning', 'pytorch_lightning', 'pyarrow', 'numpy'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, recorded], cwd=TESTS, text=True) == "set()\n"
    )


def test_bad_input_raises_what_python_would(recorded, tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match="memprof/<run id>"):
            lightning_memprof.load(folder)
    with pytest.raises(ValueError, match="1999"):
        lightning_memprof.load(recorded, run="1999")
    with pytest.raises(KeyError, match="phases"):
        lightning_memprof.load(recorded).tables["phase"]


def test_lost_files_are_warned_of(recorded, tmp_path, monkeypatch):
    logs = shutil.copytree(recorded, tmp_path / "logs")
    monkeypatch.chdir(tmp_path)
    report = lightning_memprof.load("logs")
    monkeypatch.chdir(TESTS)
    assert len(report.tables["phases"]) > 0
    next(logs.glob("**/phases-*")).write_bytes(b"spoilt")
    with pytest.warns(UserWarning, match="phases-000-00000.parquet is damaged"):
        lightning_memprof.load(logs)
    shutil.rmtree(logs)
    with pytest.warns(UserWarning, match="rank 0 are gone"):
        assert len(report.tables["phases"]) == 0


CELLS = [
    """import lightning_memprof, planted, torch

class Model(planted.Tiny):
    def training_step(self, batch, batch_idx):
        self.kept.append(torch.ones(1 << 20))  # "typed" in a <cell> &amp;
        return super().training_step(batch, batch_idx)""",
    "planted.trainer('logs').fit(Model(), planted.loader(40))",
    "lightning_memprof.load('logs')",
]


def test_a_notebook_shows_the_page_with_the_source_of_its_cells(tmp_path):
    messages = []
    with run_kernel(cwd=tmp_path) as kernel:
        for cell in [f"import sys; sys.path.append({str(TESTS)!r})", *CELLS]:
            reply = kernel.execute_interactive(cell, output_hook=messages.append, timeout=300)
            assert reply["content"]["status"] == "ok", reply
    (shown,) = [message["content"]["data"] for message in messages if message["msg_type"] == "execute_result"]
    assert "Rank 0 peaks at 160.0 MiB" in shown["text/plain"]
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<!doctype html><meta charset=utf-8>{shown['text/html']}")
    with browsing.chromium() as browser, browsing.visit(browser, notebook) as page:
        frame = page.frames[1]
        assert frame.inner_text("h1") == "Tensors peak at 160.0 MiB"
        assert frame.evaluate("origin") == "null"
        frame.click("nav >> text=Source")
        assert 'torch.ones(1 << 20))  # "typed" in a <cell> &amp;' in frame.inner_text("#source")
