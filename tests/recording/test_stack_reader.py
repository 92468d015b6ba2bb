"""The one wheel reads the frames of every Python that it claims. .ci/oldest fetches any that is absent."""

import subprocess

import pytest
from interpreters import find
from product import SCENARIOS

from lightning_memprof import _native


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"])
def test_the_tap_reads_what_python_does(version):
    command = [find(version), SCENARIOS / "stack_reader.py", _native.__file__]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.stderr, done.stdout) == ("", f"{300 * 7 + 2 + 4 * 2 + 200}\n")
