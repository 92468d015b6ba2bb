"""`load()`: findings, tables, and the report in a notebook."""

import dataclasses
import shutil
import subprocess
import sys

import browser as browsing
import duckdb
import made_up
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import troubled
from jupyter_client.manager import run_kernel
from made_up import PEAK, SPIKE
from product import SUPPORT, cli, line_of, merge, table

import lightning_memprof


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return troubled.runs_out(tmp_path_factory.mktemp("recorded"))


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    """Its files are journals, as those of a job that was killed are."""
    return made_up.job(tmp_path_factory.mktemp("gpus"), ranks=3, steps=9, sealed=False)


def test_the_report_is_the_commands(recorded):
    report = lightning_memprof.load(recorded)
    assert report.to_dict() == merge(recorded)
    assert report.run_id == next(recorded.glob("memprof/*")).name
    assert f"{report}\n" == cli("merge", recorded).stdout
    assert report.to_html() == cli("merge", recorded, "--format", "html").stdout


def test_findings_are_typed(recorded):
    oom, leak = findings = lightning_memprof.load(recorded).findings
    assert (oom.code, oom.severity, oom.bytes, oom.figures["step"]) == ("oom", "error", 4 << 50, 29)
    assert (leak.code, leak.ranks, leak.device, leak.holder) == ("leak", (0,), "cpu", "model.kept[*]")
    line = line_of(troubled.__file__, "leak")
    assert leak.stack == (lightning_memprof.StackLine(troubled.__file__, line, "training_step"),)
    assert str(leak).splitlines() == [
        "warning: leak",
        f"  {leak.message}",
        f"  at {troubled.__file__}:{line} in training_step",
        f"  Fix: {leak.fix}",
    ]
    assert "\x1b" not in str(dataclasses.replace(leak, message="\x1b[2J"))
    assert len({*findings, *lightning_memprof.load(recorded).findings}) == 2
    assert list(pd.DataFrame(findings).code) == ["oom", "leak"]


def test_a_symptom_names_its_cause(tmp_path):
    found = {finding.code: finding for finding in lightning_memprof.load(troubled.gathers(tmp_path)).findings}
    assert (found["phase-spike"].cause, found["leak"].cause) == (None, "phase-spike")
    assert str(found["leak"]).startswith("info: leak, a symptom of phase-spike\n")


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
    assert repr(phases).startswith("<Table phases: 324 rows of rank, segment, step, ")


def test_of_rows_that_replace_each_other_in_a_journal_only_the_last_is_given(gpus):
    progress = pl.DataFrame(lightning_memprof.load(gpus).tables["progress"])
    assert progress["rank", "status"].rows() == [(0, "finished"), (1, "finished"), (2, "finished")]


def test_it_imports_no_heavy_package(recorded):
    script = (
        "import sys, lightning_memprof\n"
        "report = lightning_memprof.load(sys.argv[1])\n"
        "report.tables['phases'].__arrow_c_stream__(), report._repr_html_(), repr(report)\n"
        "print({'torch', 'lightning', 'pytorch_lightning', 'pyarrow', 'numpy'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, recorded], cwd=SUPPORT, text=True) == "set()\n"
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
    monkeypatch.chdir(SUPPORT)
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


def test_a_notebook_shows_the_page_with_the_lines_of_its_cells(tmp_path):
    messages = []
    with run_kernel(cwd=tmp_path) as kernel:
        for cell in [f"import sys; sys.path.append({str(SUPPORT)!r})", *CELLS]:
            reply = kernel.execute_interactive(cell, output_hook=messages.append, timeout=300)
            assert reply["content"]["status"] == "ok", reply
    (shown,) = [message["content"]["data"] for message in messages if message["msg_type"] == "execute_result"]
    assert "peaks at 160.0 MiB" in shown["text/plain"]
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<!doctype html><meta charset=utf-8>{shown['text/html']}")
    with browsing.chromium() as browser, browsing.visit(browser, notebook) as page:
        frame = page.frames[1]
        assert frame.inner_text("h1") == "Tensors peak at 160.0 MiB"
        assert frame.evaluate("origin") == "null"
        frame.click("nav >> text=Source")
        assert frame.inner_text("article .place") == "Cell In[2]:5"
        assert frame.inner_text("#source .badge") == "leak"
        assert 'torch.ones(1 << 20))  # "typed" in a <cell> &amp;' in frame.inner_text("#source")
