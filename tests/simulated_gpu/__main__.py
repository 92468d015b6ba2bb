"""Runs torch's real CUDA allocator where there is no GPU. cuda.c says what is simulated.

    python tests/simulated_gpu COMMAND...

torch must be a CUDA build, as it is by default on Linux.
"""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

# What the CUDA headers expect of a header that torch does not install.
_HOST_DEFINES = """
#define __device_builtin__
#define __host__
#define __device__
#define __CUDA_INTERNAL_COMPILATION__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define CUDARTAPI
#define __cudart_builtin__
"""


def environment(folder):
    """Builds the libraries in `folder`, and returns the variables that make a process use them."""
    (header,) = _packages().glob("nvidia/*/include/driver_types.h")
    (folder / "crt").mkdir()
    (folder / "crt" / "host_defines.h").write_text(_HOST_DEFINES)
    imported = _symbols(_packages() / "torch" / "lib" / "libcaffe2_nvrtc.so", "--undefined-only")
    libraries = {"libcuda.so.1": [name for name in imported if re.match("cu[A-Z]", name)]}
    for name in ("libcudart", "libcublas", "libcublasLt"):
        real = min(_packages().glob(f"nvidia/*/lib/{name}.so.*"))
        libraries[real.name] = _symbols(real, "--defined-only")
    simulator = folder / "libnvidia-ml.so.1"
    _compile(simulator, Path(__file__).with_name("cuda.c"), "-I", header.parent, "-I", folder)
    simulated = set(_symbols(simulator, "--defined-only"))
    for name, symbols in libraries.items():
        # Each takes the real one's name, depends on the simulator, and adds what that lacks.
        stubs = [f'int {each}() __attribute__((alias("succeed")));' for each in set(symbols) - simulated]
        (folder / "stubs.c").write_text("\n".join(["static int succeed() { return 0; }", *stubs]))
        _compile(folder / name, folder / "stubs.c", "-Wl,--no-as-needed,--default-symver", simulator)
    return {
        "LD_PRELOAD": " ".join(str(folder / name) for name in (simulator.name, *libraries)),
        "SIMULATED_GPU_STATE": str(folder / "state"),
    }


def _packages():
    return Path(importlib.util.find_spec("torch").origin).parents[1]


def _compile(library, *arguments):
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, *arguments]
    subprocess.run(command, check=True)


def _symbols(library, which):
    listed = subprocess.run(["nm", "-D", which, library], check=True, capture_output=True, text=True).stdout
    return re.findall(r" [TU] (\w+)", listed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | environment(Path(scratch))))
