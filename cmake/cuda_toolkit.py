"""Finds CUDA for CMake and for the build backend: an installed toolkit, else NVIDIA's PyPI packages."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

OLDEST_RELEASE = (12, 8)
PYPI_COMPILER = [
    f"nvidia-{name}==13.0.*" for name in ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")
]


def _in_pypi_packages(path: str) -> list[Path]:
    return [found for folder in sys.path if (found := Path(folder, "nvidia/cu13", path)).exists()]


def _is_recent(nvcc: str) -> bool:
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)\.(\d+)", banner)
    return release is not None and (int(release[1]), int(release[2])) >= OLDEST_RELEASE


def find_nvcc() -> str | None:
    """The first nvcc that is recent enough, trying the environment's choices before the usual places."""
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    candidates = [
        os.environ.get("CUDACXX", ""),
        *(f"{home}/bin/nvcc" for home in homes if home),
        "nvcc",
        "/usr/local/cuda/bin/nvcc",
        *map(str, _in_pypi_packages("bin/nvcc")),
    ]
    return next((nvcc for nvcc in map(shutil.which, candidates) if nvcc and _is_recent(nvcc)), None)


def find_headers() -> list[str]:
    """The folders that hold CUDA's headers."""
    nvcc = find_nvcc()
    if nvcc is None:
        return [str(folder) for folder in _in_pypi_packages("include")]
    # The nvcc on PATH is often a link or a script, so only it knows where its toolkit is.
    command = [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]
    steps = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    folders = re.findall(r'"-I([^"]+)"', steps) or ["/usr/include"]
    return sorted({os.path.realpath(folder) for folder in folders})


if __name__ == "__main__":
    answer = find_nvcc() if sys.argv[1] == "nvcc" else ";".join(find_headers())
    if not answer:
        sys.exit(
            "Found no CUDA toolkit of release {}.{} or later. Point CUDA_HOME at one, or run: ".format(
                *OLDEST_RELEASE
            )
            + " ".join(["pip install", *map(repr, PYPI_COMPILER)])
        )
    print(answer)
