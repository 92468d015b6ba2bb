"""The one wheel reads the frames of every Python that it claims. .ci/oldest fetches any that is absent."""

import os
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


@pytest.mark.parametrize("version", ["3.16.0", "3.15.0a3"])
def test_a_python_that_has_not_been_tested_is_refused(tmp_path, version):
    """A preloaded library gives the version. Were it believed, this Python would be read by other offsets."""
    source, library = tmp_path / "version.c", tmp_path / "version.so"
    source.write_text(f'const char *Py_GetVersion(void) {{ return "{version} (main)"; }}')
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    options = {"env": os.environ | {"LD_PRELOAD": str(library)}, "capture_output": True, "text": True}
    python = find("3.10")
    if version not in subprocess.run([python, "-VV"], check=True, **options).stdout:
        pytest.skip("this Python has its library linked in, so the version cannot be replaced")
    done = subprocess.run([python, SCENARIOS / "stack_reader.py", _native.__file__], check=False, **options)
    assert done.stderr.endswith(f"RuntimeError: the frames of Python {version} cannot be read\n")
