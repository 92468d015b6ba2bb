import gc
import os
import subprocess

import pytest

pytest.register_assert_rewrite("product", "verdicts")


def pytest_collection_modifyitems(items):
    import torch

    # Many tests collect garbage, and need not go through the libraries' objects each time.
    gc.collect()
    gc.freeze()
    if "SIMULATED_GPU_STATE" in os.environ:
        torch.backends.cudnn.enabled = False
    if torch.cuda.device_count() == 0:
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="no GPU"))


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def recording_never_stops(request, caplog):
    """A fault of ours is only a warning, which would let a broken recorder pass its tests."""
    yield
    stopped = [
        record.getMessage()
        for record in caplog.get_records("call")
        if "stopped recording" in record.getMessage()
    ]
    assert not stopped or "expects_fault" in request.keywords, stopped


@pytest.fixture(autouse=True)
def no_earlier_models(monkeypatch):
    """Each test is a job of its own, though the models of the others may wait for the collector."""
    from lightning_memprof._tensors import earlier_models

    monkeypatch.setattr(earlier_models, "history", earlier_models.History())


@pytest.fixture(autouse=True)
def shared_gpu(request, monkeypatch):
    import product

    marks = {mark.name for mark in request.node.iter_markers()}
    monkeypatch.setattr(product, "SHARES_ITS_GPU", "gpu" in marks and "alone" not in marks)


@pytest.fixture
def no_other_models():
    """A script's models and optimizers are found among the objects that are not frozen."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def no_garbage_is_released_meanwhile():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def empty_gpu():
    import planted

    planted.empty_gpu()


@pytest.fixture(scope="session")
def fake_nvml_library(tmp_path_factory):
    from product import SUPPORT

    library = tmp_path_factory.mktemp("nvml") / "libfake-nvml.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", library, SUPPORT / "fake_nvml.c"], check=True
    )
    return library


@pytest.fixture
def deterministic(monkeypatch):
    """Two runs on a GPU then have the same bits. Memory that is never written keeps what it had."""
    import torch

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
