"""`@pytest.mark.limit_torch_memory`, in a pytest of its own."""

import re

from product import python

SUITE = """
import pytest, torch

@pytest.fixture
def model():
    return torch.nn.Linear(2048, 2048)

@pytest.mark.limit_torch_memory("9MiB")
def test_within(model):
    with torch.no_grad():
        model(torch.ones(512, 2048))

@pytest.mark.limit_torch_memory("7 MiB")
def test_over():
    first = torch.ones(1 << 20)
    second = first * 2

@pytest.mark.limit_torch_memory("1GiB")
def test_its_own_failure():
    assert torch.ones(1).item() == 2

@pytest.mark.limit_torch_memory("1 5G")
def test_unclear():
    pass

@pytest.mark.limit_torch_memory(1 << 20)
def test_no_tensors():
    pass

def test_unmarked():
    torch.ones(1 << 24)
"""
OTHER_SUITE = """
import sys

def test_nothing_is_loaded(pytestconfig):
    ours = [name for name in sys.modules if name.startswith(("torch", "lightning"))]
    assert sorted(ours) == ["lightning_memprof", "lightning_memprof.pytest_plugin"]
    plugin = sys.modules["lightning_memprof.pytest_plugin"]
    hooks = {each.name for each in pytestconfig.pluginmanager.get_hookcallers(plugin)}
    assert hooks == {"pytest_configure", "pytest_collection_modifyitems"}
"""


def pytest_on(folder, suite):
    (folder / "test_it.py").write_text(suite)
    return python(
        "-m", "pytest", "--strict-markers", "-v", "-p", "no:cacheprovider", cwd=folder, check=False
    ).stdout


def test_a_test_fails_by_its_own_tensors_with_their_lines(tmp_path):
    output = pytest_on(tmp_path, SUITE)
    assert dict(re.findall(r"::test_(\w+) ([A-Z]+)", output)) == {
        "within": "PASSED",
        "over": "FAILED",
        "its_own_failure": "FAILED",
        "unclear": "ERROR",
        "no_tensors": "PASSED",
        "unmarked": "PASSED",
    }
    assert "peak at 8.0 MiB on cpu, 1.0 MiB over its limit of 7.0 MiB" in output
    assert re.search(r"4.0 MiB +\S*test_it.py:16 +second = first \* 2", output)
    assert ("assert 1.0 == 2" in output, "15G or 1.5G" in output) == (True, True)


def test_another_suite_loads_no_torch(tmp_path):
    output = pytest_on(tmp_path, OTHER_SUITE)
    assert " 1 passed" in output, output
