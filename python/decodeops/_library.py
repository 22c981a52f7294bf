"""Loads the compiled library, which defines the ops."""

import ctypes
import sys
from pathlib import Path

import torch
from torch.torch_version import TorchVersion

_FILE_NAME = "libdecodeops.so"
_OLDEST_TORCH = "2.11"


def _find() -> Path:
    # An editable install spreads the package over the source tree and site-packages.
    folders = list(sys.modules["decodeops"].__path__)
    for folder in folders:
        if (path := Path(folder, _FILE_NAME)).is_file():
            return path
    raise ImportError(
        f"decodeops has not been built: there is no {_FILE_NAME} in {' or '.join(folders)}. "
        "Run `pip install .` in the source tree."
    )


def _load() -> Path:
    # The ".dev0" admits that release's own previews, which NVIDIA's containers ship.
    if TorchVersion(torch.__version__) < f"{_OLDEST_TORCH}.dev0":
        raise ImportError(f"decodeops needs torch {_OLDEST_TORCH} or later, found {torch.__version__}")
    path = _find()
    torch.ops.load_library(str(path))
    return path


PATH = _load()


def parameters(op: str) -> list[str]:
    return [argument.name for argument in getattr(torch.ops.decodeops, op).default._schema.arguments]


def written_arguments(op: str) -> list[str]:
    schema = getattr(torch.ops.decodeops, op).default._schema
    return [argument.name for argument in schema.arguments if argument.is_write]


def destinations(op: str) -> list[str]:
    """The arguments of an out form that take the place of the results. Other ops have none."""
    return written_arguments(op) if op.endswith("_out") else []


def build_info() -> dict[str, str]:
    """What the library was built with and for: "cuda", "architectures" and "torch target"."""
    describe = ctypes.CDLL(str(PATH)).decodeops_build_info
    describe.restype = ctypes.c_char_p
    return dict(line.split("=") for line in describe().decode().splitlines())
