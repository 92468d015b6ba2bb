"""A recording of format version 1, which every release must open, and harmed copies of it.

tests/fixtures/make_format_1.py planted the figures.
"""

import os
import random
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from forked import merge_here
from product import MIB, SUPPORT, TESTS, assert_peak_adds_up, cli, device

from lightning_memprof import _native

FIXTURE = TESTS / "fixtures" / "format-1"
JOURNAL = "rank=1/journal-000-00000.log"
WEIGHT = 64 * 64 * 4


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "run")


def test_the_fixture_gives_its_planted_figures():
    assert [file.name for file in FIXTURE.glob("rank=1/*")] == ["journal-000-00000.log"]
    assert {file.suffix for file in FIXTURE.glob("rank=0/*")} == {".parquet"}
    report = merge_here(FIXTURE)
    assert (report["warnings"], report["run"]["missing_ranks"]) == ([], [])
    assert [(rank["host"], rank["status"], rank["steps"]) for rank in report["ranks"]] == [
        ("node-0", "finished", 12),
        ("node-1", "unfinished", 12),
    ]
    for rank, each in enumerate([MIB, 3 * MIB]):
        cpu = device(report, rank)
        peak, line = cpu["peak"], cpu["peak"]["by_line"][0]
        assert_peak_adds_up(peak)
        assert (peak["step"], line["file"], line["bytes"]) == (11, "/proc/self/cwd/train.py", 12 * each)
        assert (peak["by_category"]["parameters"], peak["by_category"]["optimizer_state"]) == (
            WEIGHT,
            2 * WEIGHT + 4,
        )
        assert [row["allocated_bytes"] for row in cpu["lines"] if row["line"] == line["line"]] == [12 * each]
        assert any(row["read_bytes"] >= WEIGHT for row in cpu["traffic"])
    (leak,) = [finding for finding in report["findings"] if finding["code"] == "leak"]
    assert (leak["ranks"], leak["holder"], leak["stack"][0]["line"]) == (
        [0, 1],
        "model.kept[*]",
        line["line"],
    )
    gap = report["imbalance"]
    assert (gap["max_rank"], gap["spread_bytes"], gap["by_line"][0]["bytes"]) == (1, 24 * MIB, 24 * MIB)
    assert {gpu["uuid"]: gpu["used_bytes"] // MIB for gpu in report["gpus"]} == {
        "fake-0": 1000,
        "fake-1": 2000,
        "fake-2": 3000,
    }
    ledger = report["ranks"][0]["devices"][1]["ledger"]
    assert [ledger[key] // MIB for key in ("allocated", "reserved", "process")] == [500, 800, 1200]
    assert "self.kept.append(torch.empty(" in cli("lines", FIXTURE).stdout


def test_a_copy_as_browsers_and_file_managers_make_it_reads_the_same(copy):
    expected = merge_here(copy)
    for file in list(copy.glob("*/*")):
        for name in ("._{}", "{}:Zone.Identifier", "{}.crdownload", ".{}.Ab12Cd"):
            file.with_name(name.format(file.name)).write_text("not ours")
        shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
    (copy / "__MACOSX/rank=7").mkdir(parents=True)
    (copy / "__MACOSX/rank=7/._journal-000-00000.log").touch()
    os.mkfifo(copy / "rank=0/notes-000-00000.parquet")
    shutil.copytree(copy / "rank=1", copy / "rank=1 copy")
    (copy / "rank=0").rename(copy / "rank%3D0")
    (copy / "rank=1").rename(copy / "rank=1 (2)")
    folder = copy.rename(copy.with_name(os.fsdecode("mes résultats 日本 ".encode() + b"\xe9")))
    assert merge_here(folder) == expected


@pytest.mark.parametrize("end", [" ", "\r", "\r\n"])
def test_a_pasted_path_may_end_in_white_space(end):
    assert merge_here(f"{FIXTURE}{end}") == merge_here(FIXTURE)


def rewrite(file, change=lambda table: table, version=b"1"):
    table = pq.ParquetFile(file).read()
    metadata = pq.read_metadata(file).metadata
    ours = {b"memprof.format_version": version, b"memprof.tables": metadata[b"memprof.tables"]}
    pq.write_table(change(table).replace_schema_metadata(ours), file, compression="zstd")


def test_columns_and_tables_that_a_later_release_adds_are_passed_over(copy):
    expected = merge_here(copy)
    for file in copy.glob("rank=0/*"):
        rewrite(file, lambda table: table.append_column("later", pa.array([[1.5]] * len(table))))
    shutil.copy(file, copy / "rank=0" / "later-000-00000.parquet")
    assert merge_here(copy) == expected


def test_a_file_that_another_tool_saved_again_is_read_despite_its_old_checksum(copy):
    expected = merge_here(copy)
    for file in copy.glob("rank=0/*"):
        metadata = pq.read_metadata(file).metadata
        assert metadata[b"memprof.checksum"].startswith(b"crc32:")
        pq.write_table(
            pq.ParquetFile(file).read().replace_schema_metadata(metadata), file, compression="zstd"
        )
    assert merge_here(copy) == expected


def test_a_newer_format_is_refused_even_beside_a_run_that_can_be_read(copy, tmp_path):
    for file in copy.glob("rank=0/*"):
        rewrite(file, version=b"2")
    (copy / JOURNAL).write_bytes((copy / JOURNAL).read_bytes().replace(b"MEMPROFJ\x01", b"MEMPROFJ\x02"))
    done = cli("merge", copy, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "format version 2 and this release reads up to 1: upgrade" in done.stderr
    shutil.copytree(FIXTURE, tmp_path / "older")
    assert "format version 2" in cli("merge", tmp_path).stderr


@pytest.mark.parametrize("name", [JOURNAL, "rank=0/peaks-000-00000.parquet"])
@pytest.mark.parametrize(
    "harm", ["emptied", "cut", "zeros", "hole", "as text", "foreign", "another's Parquet"]
)
def test_a_bad_file_is_named_and_the_rest_is_read(copy, name, harm):
    file = copy / name
    if harm == "another's Parquet":
        pq.write_table(pa.table({"loss": [0.5]}), file)
    else:
        whole = file.read_bytes()
        harmed = {
            "emptied": b"",
            "cut": whole[:500],
            "zeros": bytes(len(whole)),
            "foreign": b"epoch 1\n" * 99,
        }
        harmed["hole"] = whole[:100] + bytes(400) + whole[500:]
        harmed["as text"] = whole.replace(b"\n", b"\r\n")
        file.write_bytes(harmed[harm])
    report = merge_here(copy)
    (warning,) = report["warnings"]
    assert name in warning
    assert report["run"]["missing_ranks"] == [1] * (name == JOURNAL)
    assert device(report)["peak"]["bytes"] // MIB == 12


def repeated(value, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int8), [value])


@pytest.mark.parametrize(
    ("column", "words"),
    [
        (lambda: repeated("nvml", 20_000_000), "20000000 rows"),
        (lambda: pa.ListArray.from_arrays([0, 20_000_000], np.zeros(20_000_000, bool)), "values in a"),
        (lambda: repeated("x" * MIB, 600), "bytes of text"),
    ],
    ids=["rows", "list", "text"],
)
def test_a_small_file_that_unpacks_to_a_huge_one_is_refused_in_little_memory(copy, column, words):
    file = copy / "rank=0/source-000-00000.parquet"
    rewrite(file, lambda _: pa.table({"text": column()}))
    assert file.stat().st_size < MIB
    measured = (
        "import sys; from lightning_memprof.__main__ import main; main();"
        "print(*(line for line in open('/proc/self/status') if 'VmHWM' in line))"
    )
    command = [sys.executable, "-c", measured, "merge", copy]
    done = subprocess.run(command, capture_output=True, text=True, cwd=SUPPORT, check=True, timeout=20)
    assert done.stdout.splitlines()[1].startswith("Rank 1 is the heaviest")
    assert int(done.stdout.split()[-2]) < 100_000
    for part in (file.name, words, "the limit is"):
        assert part in done.stderr


def frames(journal):
    at = 12
    while at < len(journal):
        (length,) = struct.unpack_from("<I", journal, at)
        yield journal[at + 8 : at + 8 + length]
        at += 8 + length


def lie(payload, chance):
    """Overwrites a few numbers in the columns of one table, so that Arrow still accepts them."""
    bodies, at = [], 0
    while at < len(payload):
        at += 4 + struct.unpack_from("<I", payload, at)[0]
        (length,) = struct.unpack_from("<I", payload, at)
        (_, batch) = pa.ipc.MessageReader.open_stream(payload[at + 4 : at + 4 + length])
        at += 4 + length
        bodies.append(range(at - 8 - batch.body.size, at - 8, 8))
    body, payload = chance.choice(bodies), bytearray(payload)
    used = [at for at in body if any(payload[at : at + 8])]
    for at in chance.sample(used, min(len(used), 2)):
        number = chance.choice([-1, 0, 1, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)])
        struct.pack_into("<q", payload, at, number)
    return payload


def test_numbers_that_lie_under_good_checksums_never_crash_a_command(copy, capfd):
    """LIES in the environment sets the number of trials."""
    honest = (copy / JOURNAL).read_bytes()
    for seed in range(int(os.environ.get("LIES", 60))):
        chance = random.Random(seed)
        payloads = [
            lie(payload, chance) if number else payload for number, payload in enumerate(frames(honest))
        ]
        checked = (struct.pack("<II", len(each), zlib.crc32(each)) + each for each in payloads)
        (copy / JOURNAL).write_bytes(honest[:12] + b"".join(checked))
        command = chance.choice([["merge"], ["merge", "--rank", "1"], ["lines", "--rank", "1"], ["traffic"]])
        assert _native.main(["lightning-memprof", *command, str(copy)]) in (0, 2), seed
        assert "panicked" not in capfd.readouterr().err, seed
