"""Made-up GPU jobs, written through the real writer. `made_up_job.rs` says what they hold."""

import functools
import json
import subprocess

from product import MIB, ROOT

PEAK = 9000 * MIB
SPIKE = 2000 * MIB


@functools.cache
def program():
    command = ["cargo", "build", "--workspace", "--example", "made_up_job", "--message-format", "json"]
    built = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    (path,) = filter(None, (json.loads(line).get("executable") for line in built.stdout.splitlines()))
    return path


def job(folder, ranks, steps):
    subprocess.run([program(), folder, str(ranks), str(steps)], check=True)
    return folder
