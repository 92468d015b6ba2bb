"""Times `merge`, its start included, on made-up jobs, beside DuckDB's query for the spread by step.

    python tests/bench/merge_speed.py [--rounds 5] [--spark] [--no-traces] [RANKSxSTEPS...]

The jobs are written by the real writer, in a release build, with traces as long as GPT-2's.
`--spark` needs pyspark and Java.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SPREAD = """
select step, max(peak) - min(peak) as spread, max_by(rank, peak) as heaviest
from (select rank, step, max(peak_bytes) as peak from {} where device like 'cuda%' group by rank, step)
group by step order by spread desc limit 1
"""
DUCKDB = """
import sys, duckdb
duckdb.execute("set enable_progress_bar = false")
query = sys.argv[2].format("read_parquet(?, hive_partitioning = true)")
print(duckdb.execute(query, [sys.argv[1] + "/*/phases-*.parquet"]).fetchone())
"""
SPARK = """
import sys, pyspark.sql
spark = pyspark.sql.SparkSession.builder.master("local[*]").config("spark.driver.memory", "4g")
spark = spark.config("spark.driver.host", "127.0.0.1").config("spark.ui.enabled", False).getOrCreate()
spark.read.option("pathGlobFilter", "phases-*.parquet").parquet(sys.argv[1]).createTempView("phases")
print(tuple(spark.sql(sys.argv[2].format("phases")).first()))
"""


def measure(*arguments):
    """Returns seconds, the highest RSS in MB, and the output."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, output


def compare(folder, ranks, steps, rounds, spark, traces):
    generate = ["cargo", "run", "--quiet", "--release", "--example", "made_up_job", folder, ranks, steps]
    subprocess.run([*generate, *(["traces"] if traces else [])], cwd=ROOT, check=True)
    size = sum(file.stat().st_size for file in Path(folder).glob("*/*"))
    print(f"{ranks} ranks of {steps} steps: {size / 1e6:.0f} MB")
    heaviest, step = int(ranks) - 1, int(steps) * 2 // 3
    tools = {
        "merge": (["-m", "lightning_memprof", "merge", folder], f"Rank {heaviest} is the heaviest"),
        "DuckDB": (["-c", DUCKDB, folder, SPREAD], f"({step}, "),
    }
    results = {name: [] for name in tools}
    for _ in range(rounds):
        for name, (command, _) in tools.items():
            results[name].append(measure(*command))
    if spark:
        tools["Spark"], results["Spark"] = tools["DuckDB"], [measure("-c", SPARK, folder, SPREAD)]
    for name, runs in results.items():
        seconds, memory, outputs = zip(*runs, strict=True)
        assert all(tools[name][1] in output for output in outputs), outputs[0]
        spread = f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
        print(f"  {name}: {spread}, {max(memory):.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["8x10000", "8x100000", "1024x10000"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--spark", action="store_true")
    parser.add_argument("--no-traces", dest="traces", action="store_false")
    options = parser.parse_args()
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            compare(scratch, *size.split("x"), options.rounds, options.spark, options.traces)
