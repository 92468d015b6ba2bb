"""Installed outside the checkout, the main job runs."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from product import MIB, ROOT, SCENARIOS, free_port


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def build_wheel(folder):
    call(Path(sys.executable).parent / "maturin", "build", "--out", folder, cwd=ROOT)
    (wheel,) = folder.glob("*-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"lightning_memprof/py.typed", "lightning_memprof/_native.pyi"} <= set(archive.namelist())
        (metadata,) = [
            archive.read(name).decode() for name in archive.namelist() if name.endswith("/METADATA")
        ]
    needs = [
        line.split()[1].partition(">")[0]
        for line in metadata.splitlines()
        if line.startswith("Requires-Dist")
    ]
    assert sorted(needs) == ["lightning", "torch"]
    return wheel


def build_sdist(folder):
    call(Path(sys.executable).parent / "maturin", "sdist", "--out", folder, cwd=ROOT)
    (sdist,) = folder.glob("*.tar.gz")
    return sdist


@pytest.mark.parametrize("source", ["wheel", pytest.param("sdist", marks=pytest.mark.thorough)])
def test_the_main_job_runs_from(tmp_path, source):
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / "bin" / "python"
    # The compiled crates and the gigabytes of torch are borrowed, and the package itself is not.
    environment = os.environ | {"CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target"))}
    environment["MATURIN_PEP517_ARGS"] = "--profile dev"
    package = build_wheel(tmp_path) if source == "wheel" else build_sdist(tmp_path)
    call(python, "-m", "pip", "install", "--no-deps", package, env=environment)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    options = {"cwd": tmp_path, "env": os.environ | {"MASTER_PORT": free_port(), "PYTHONPATH": ""}}
    assert call(python, "-c", "import lightning_memprof as m; print(m.__file__)", **options).startswith(
        str(packages)
    )
    call(python, SCENARIOS / "ranks.py", "lightning.pytorch", "ddp_fork", "memlab", "logs", **options)
    report = json.loads(
        call(python.parent / "lightning-memprof", "merge", "logs", "--format", "json", **options)
    )
    # This needs a file of the package that is no module.
    (tmp_path / "script.py").write_text("import torch; torch.ones(1)")
    call(python.parent / "lightning-memprof", "run", "--dir", "script", "script.py", **options)
    assert any(tmp_path.glob("script/memprof/*/rank=0/peaks-*"))
    assert (report["imbalance"]["max_rank"], report["imbalance"]["spread_bytes"]) == (1, 48 * MIB)
