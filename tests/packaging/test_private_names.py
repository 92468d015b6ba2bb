"""Fails when a private name that lightning_memprof/_internals relies on has moved.

Its other functions run in every recording, where a fault fails the test through conftest.py.
"""

import importlib
import re
from pathlib import Path

import lightning
import planted
import pytest
import torch
from packaging.version import Version

from lightning_memprof._internals import lightning as lightning_internals
from lightning_memprof._internals import torch as torch_internals
from lightning_memprof._probes import selfcheck

LIGHTNING = Version(lightning.__version__).release
MARKERS = [
    (package, marker.path, marker.function)
    for library in (lightning_internals.LIBRARY, torch_internals.LIBRARY)
    for package in library.marked
    for marker in library.markers
]


@pytest.mark.parametrize(("package", "path", "function"), MARKERS)
def test_each_marker_names_code_that_exists(package, path, function):
    place = Path(importlib.import_module(package).__file__).parent / path
    files = list(place.glob("*.py")) if path.endswith("/") else [place]
    defined = {name for file in files for name in re.findall(r"def (\w+)\(", file.read_text())}
    exists = function in defined if function else bool(files)
    assert exists == (function != "_broadcast_sigterm_tensor" or LIGHTNING >= (2, 5, 2))


def test_each_profiler_action_is_still_emitted(tmp_path):
    class Manual(planted.Tiny):
        def training_step(self, batch, batch_idx):
            self.optimizers().step()

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch

    trainer, model = planted.trainer(tmp_path, profiler="simple", enable_checkpointing=True), Manual()
    model.automatic_optimization = False
    for stage in (trainer.fit, trainer.validate, trainer.test, trainer.predict):
        stage(model, planted.loader())
    actions = {
        action.rpartition(".")[2]
        for action in trainer.profiler.recorded_durations
        if lightning_internals.action_kind(action)
    }
    not_yet = {"save_checkpoint"} if LIGHTNING < (2, 5) else set()
    assert actions == {*lightning_internals._ACTIONS, *lightning_internals._BARE_ACTIONS} - not_yet


def test_a_module_call_has_the_module_as_its_first_plain_local():
    code = torch_internals.module_call_code()
    assert torch.nn.Module.__call__.__code__ is code
    assert (code.co_varnames[0], code.co_cellvars) == ("self", ())


def test_the_cuda_functions_that_cannot_run_here_exist():
    for name in ("_cuda_memoryStats", "_cuda_hasPrimaryContext"):
        assert torch.version.cuda is None or callable(getattr(torch._C, name))
    # torch 2.4 has no stub for the second.
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    assert "def _cuda_memoryStats(device" in stubs
    assert "def _cuda_hasPrimaryContext(device" in stubs or torch.__version__ < "2.5"


@pytest.mark.skipif(torch.version.cuda is None, reason="this build of torch has no CUDA libraries")
def test_every_hook_installs_even_beside_torchvisions_own_cuda_runtime():
    import torchvision  # noqa: F401

    assert selfcheck.obstacles() == (None, None, None, None)
