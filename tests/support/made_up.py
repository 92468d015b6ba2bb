"""Made-up GPU jobs, written through the real writer. `made_up_job.rs` says what they hold."""

import functools
import json
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
from product import MIB, ROOT

PEAK = 9000 * MIB
SPIKE = 2000 * MIB


@functools.cache
def program():
    command = ["cargo", "build", "--workspace", "--example", "made_up_job", "--message-format", "json"]
    built = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    (path,) = filter(None, (json.loads(line).get("executable") for line in built.stdout.splitlines()))
    return path


def job(folder, ranks, steps, sealed=True, traces=False):
    options = [*([] if sealed else ["journals"]), *(["traces"] if traces else [])]
    subprocess.run([program(), folder, str(ranks), str(steps), *options], check=True)
    return folder


def replace_column(file, name, values):
    """`values` is a list, or one value for every row."""
    rows = pq.ParquetFile(file).read()
    field = rows.schema.field(name)
    column = pa.array(values if isinstance(values, list) else [values] * len(rows), field.type)
    with pq.ParquetWriter(file, rows.schema, compression="zstd") as writer:
        writer.write_table(rows.set_column(rows.schema.get_field_index(name), field, column))
        writer.add_key_value_metadata({"memprof.format_version": "1"})
