"""What the first release offered still works. tests/fixtures/make_release_1.py ran on that release."""

import io
import json
import pickle
import re
import subprocess
import sys

import lightning as L
import planted
import pytest
from product import QUIET, TESTS, device, merge

import lightning_memprof

RELEASE = TESTS / "fixtures" / "release-1"


def keeps(released, now, path="$"):
    """Later releases may add keys, and items at a list's end."""
    if isinstance(released, dict):
        assert released.keys() <= now.keys(), path
        for key in released:
            keeps(released[key], now[key], f"{path}.{key}")
    elif isinstance(released, list):
        assert len(now) >= len(released), path
        for index, item in enumerate(released):
            keeps(item, now[index], f"{path}[{index}]")
    else:
        assert now == released, path


def test_every_public_name_argument_and_flag_is_still_there():
    script = TESTS / "fixtures" / "make_release_1.py"
    now = subprocess.run([sys.executable, script, "surface"], capture_output=True, text=True, check=True)
    keeps(json.loads((RELEASE / "surface.json").read_text()), json.loads(now.stdout))


def test_a_released_recording_gives_the_released_report():
    released, now = json.loads((RELEASE / "report.json").read_text()), merge(TESTS / "fixtures" / "format-1")
    assert len(now["findings"]) == len(released["findings"]) > 0
    # The release told a job on the CPU to keep a tensor on the CPU.
    wrong = released["findings"][1]
    wrong["fix"] = wrong["fix"].replace(", and keep it on the CPU with detach().cpu()", "")
    keeps(released, now)


@pytest.mark.parametrize("argument", ["callbacks", "profiler"])
def test_trainer_arguments_that_the_release_pickled_still_record(tmp_path, monkeypatch, argument):
    monkeypatch.chdir(tmp_path)
    saved = pickle.loads((RELEASE / "arguments.pickle").read_bytes())
    L.Trainer(accelerator="cpu", max_epochs=1, logger=False, **QUIET, **{argument: saved[argument]}).fit(
        planted.Tiny(), planted.loader(6)
    )
    # Each was given a folder of its own name, and the opposite of its default for `traffic`.
    assert (device(merge(tmp_path / argument))["traffic"] is not None) == (argument == "callbacks")


def test_a_finding_and_a_trainers_run_that_the_release_pickled_still_load():
    saved = pickle.loads((RELEASE / "arguments.pickle").read_bytes())
    assert isinstance(saved["finding"], lightning_memprof.Finding)
    assert isinstance(saved["finding"].stack[0], lightning_memprof.StackLine)
    assert re.fullmatch(r"\d{8}-\d{6}-\w{6}", saved["run"].id)


def test_a_new_pickle_names_only_the_public_package(tmp_path):
    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    named = set()
    trainer = planted.trainer(tmp_path, profiler="memlab")
    trainer.test(planted.Tiny(), planted.loader(), verbose=False)
    loaded = Listing(io.BytesIO(pickle.dumps(trainer))).load()
    assert {name for name in named if "memprof" in name} == {
        "lightning_memprof.MemProfCallback",
        "lightning_memprof.MemLabProfiler",
    }
    loaded.test(planted.Tiny(), planted.loader(), verbose=False)
    assert len(merge(tmp_path)["ranks"][0]["stages"]) == 2
