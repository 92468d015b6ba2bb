"""The one wheel reads the frames of every Python that it claims. .ci/oldest fetches any that is absent."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from product import SCENARIOS

from lightning_memprof import _native


def find(version):
    candidates = [
        shutil.which(f"python{version}"),
        *Path.home().glob(f".pyenv/versions/{version}.*/bin/python"),
    ]
    if version == "{}.{}".format(*sys.version_info):
        return sys.executable
    works = (
        path
        for path in candidates
        if path and subprocess.run([path, "-V"], capture_output=True, check=False).returncode == 0
    )
    return next(works, None) or pytest.skip(f"Python {version} is not installed")


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"])
def test_the_tap_reads_what_python_does(version):
    command = [find(version), SCENARIOS / "stack_reader.py", _native.__file__]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.stderr, done.stdout) == ("", f"{300 * 7 + 2 + 4 * 2 + 200}\n")
