"""`check`, as a CI job calls it."""

import shutil

import made_up
import planted
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from made_up import PEAK, SPIKE
from product import cli

HIGHEST = PEAK + SPIKE + 1024


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    return made_up.job(tmp_path_factory.mktemp("gpus"), ranks=2, steps=9)


@pytest.fixture(scope="module")
def cpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    planted.trainer(folder).fit(planted.Tiny(), planted.loader())
    return folder


def check(*arguments):
    done = cli("check", *arguments, check=False)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["--max-peak", "11GiB"], 0, "within the limit of 11 GiB (11,811,160,064 bytes)"),
        (["--max-peak", "11g"], 0, "11 GiB"),
        (["--max-peak", "11 gb"], 1, "over the limit of 11 GB (11,000,000,000 bytes)"),
        (["--max-peak", "11", "GB"], 1, "self.attention(x)"),
        (["--max-peak=8", "GiB"], 1, "Over it: ranks 0-1."),
        (["--max-peak", HIGHEST], 0, "Rank 1 peaks at 10.74 GiB on cuda:0"),
        (["--max-peak", HIGHEST - 1], 1, "1 B over"),
        (["--max-peak", "68%"], 0, "68% of its 16.00 GiB (10.88 GiB)"),
        (["--max-peak", "67 %"], 1, "over the limit of 67%"),
        (["--max-imbalance", "22.3"], 0, "1.95 GiB (22%) higher than rank 0"),
        (["--max-imbalance", "22.2%"], 1, "self.samples.append"),
        (["--max-imbalance", "2GiB"], 0, "within"),
        (["--max-peak", "1TB", "--max-imbalance", "0"], 1, "pass Rank 1 peaks at"),
        (["--max-peak", "12"], 2, "give a unit"),
        (["--max-peak", "1,500MB"], 2, "two readings"),
        (["--max-imbalance", "-5%"], 2, "negative"),
        (["--fail-on", "leaks"], 2, "warning, error or one of the codes"),
        (["--fail-on", ""], 2, "warning, error or one of the codes"),
    ],
)
def test_limits(gpus, arguments, code, said):
    found, text = check(*arguments, gpus)
    assert (found, said in text) == (code, True), text


def test_a_share_of_a_device_with_no_size_is_bad_usage(cpu):
    assert check(cpu, "--max-peak", "1MiB", "--max-imbalance", "0%")[0] == 0
    code, text = check(cpu, "--max-peak", "80%")
    assert (code, "Give a size" in text) == (2, True)


def test_a_missing_rank_does_not_pass(gpus, tmp_path):
    logs = shutil.copytree(gpus, tmp_path / "logs", ignore=shutil.ignore_patterns("rank=1"))
    code, text = check(logs, "--max-peak", "1TB", "--max-imbalance", "100")
    assert code == 1
    assert "FAIL There is no recording of rank 1." in text
    assert "FAIL The imbalance is unknown" in text


def test_no_data_does_not_pass(tmp_path):
    assert check(tmp_path, "--max-peak", "1TB")[0] == 2
    planted.trainer(tmp_path, max_epochs=0).fit(planted.Tiny(), planted.loader())
    code, text = check(tmp_path, "--max-peak", "1TB")
    assert (code, "finished no step" in text) == (1, True)


def test_a_job_that_failed_does_not_pass(tmp_path):
    class Model(planted.Tiny):
        def on_train_epoch_end(self):
            raise ValueError("planted")

    with pytest.raises(ValueError, match="planted"):
        planted.trainer(tmp_path).fit(Model(), planted.loader())
    code, text = check(tmp_path, "--max-peak", "1TB")
    assert (code, "FAIL Rank 0 failed." in text) == (1, True)


def test_a_lost_file_does_not_pass(cpu, tmp_path):
    logs = shutil.copytree(cpu, tmp_path / "logs")
    next(logs.glob("**/peaks-*")).unlink()
    code, text = check(logs)
    assert (code, "Not all could be read" in text) == (1, True)


def test_an_inexact_peak_does_not_pass(cpu, tmp_path):
    (file,) = shutil.copytree(cpu, tmp_path / "logs").glob("**/phases-*")
    phases = pq.ParquetFile(file).read()
    column = phases.schema.get_field_index("slack_bytes")
    unbounded = phases.set_column(column, phases.field(column), pa.nulls(len(phases), pa.int64()))
    with pq.ParquetWriter(file, phases.schema, compression="zstd") as writer:
        writer.write_table(unbounded)
        writer.add_key_value_metadata({"memprof.format_version": "1"})
    code, text = check(tmp_path, "--max-peak", "1TB")
    assert (code, "no exact peak" in text, "pass " in text) == (1, True, False)
    assert "cannot be compared" in cli("diff", cpu, tmp_path, "--run-a", file.parents[1].name).stdout
