"""Runs functions of tests/support/scenarios as processes of their own, without the seconds that imports take.

Each job works in a folder of its own, and ends through the interpreter's ordinary shutdown.
"""

import atexit
import functools
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from product import SUPPORT, free_port, start

from lightning_memprof import _native


@functools.cache
def _nursery():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "faults.so")
        compiler = ["cc", "-shared", "-fPIC", "-Wall", "-Werror"]
        subprocess.run([*compiler, "-o", library, SUPPORT / "faults.c", "-ldl"], check=True)
        # With a GPU in sight, autograd starts threads and then refuses to work in a fork.
        env = {"LD_PRELOAD": str(library), "CUDA_VISIBLE_DEVICES": ""}
        nursery = start("nursery.py", env=env, stdin=subprocess.PIPE)
        atexit.register(nursery.communicate)
        # It must have loaded the library before that is deleted.
        while str(library) not in Path(f"/proc/{nursery.pid}/maps").read_text():
            assert nursery.poll() is None, nursery.stderr.read()
            time.sleep(0.01)
    return nursery


def _ask(**order):
    nursery = _nursery()
    print(json.dumps(order, default=str), file=nursery.stdin, flush=True)
    answer = nursery.stdout.readline()
    assert answer, nursery.stderr.read()
    return json.loads(answer)


def until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


class Job:
    def __init__(self, folder, function, *arguments, env=None):
        self.folder, self.code = Path(folder), None
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in ("stdout", "stderr"):
            (self.folder / name).touch()
        env = {"LD_PRELOAD": "", "TMPDIR": self.folder} | (env or {})
        self.pid = _ask(folder=folder, function=function, arguments=arguments, env=env)

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    def said(self, word):
        """The values that the job has given `jobs.say` with this word."""
        lines = (self.folder / "stdout").read_text().split("\n")[:-1]
        return [json.loads(line.partition(" ")[2]) for line in lines if line.startswith(f"{word} ")]

    def wait_for(self, word, count=1):
        until(lambda: len(self.said(word)) >= count or self.has_ended())
        assert len(self.said(word)) >= count, self.stderr

    def has_ended(self):
        if self.code is None:
            self.code = _ask(poll=self.pid)
        return self.code is not None

    def finish(self):
        until(self.has_ended)
        assert self.code == 0, self.stderr
        return self

    def kill(self, number=signal.SIGKILL):
        """Signals the job and its children, waits for its end, and returns the time of the signal."""
        now = time.time()
        if not self.has_ended():
            os.killpg(self.pid, number)
        until(self.has_ended)
        return now


def nodes(folders, function, *arguments):
    """One job for each folder, as the nodes of one training job on loopback."""
    shared = {"MASTER_PORT": free_port(), "WORLD_SIZE": len(folders), "LOCAL_RANK": 0}
    env = {name: str(value) for name, value in shared.items()}
    return [
        Job(folder, function, *arguments, env=env | {"NODE_RANK": str(rank)})
        for rank, folder in enumerate(folders)
    ]


def merge_here(folder, *arguments):
    """`product.merge` without a new process. None if there is nothing to report."""
    with tempfile.NamedTemporaryFile() as output:
        command = ["lightning-memprof", "merge", folder, "--format", "json", "--output", output.name]
        code = _native.main([*map(str, command), *arguments])
        return json.load(output) if code == 0 else None
