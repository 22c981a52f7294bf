"""The three ways to run an op: its reference, its kernels on the emulator, and its kernels on a GPU."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import decodeops
from support.tensors import Copier, tensors_in

NAMES = ("reference", "emulator", "cuda")
ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Backend:
    """`backend.<op>(...)` takes and returns CPU tensors wherever it runs, so a test is written once."""

    name: str
    device: str
    ops: object

    def __getattr__(self, op):
        return functools.partial(self.call, getattr(self.ops, op))

    def call(self, function, *args, **kwargs):
        if all(tensor.device.type == self.device for tensor in tensors_in((args, kwargs))):
            return function(*args, **kwargs)
        copier = Copier(self.device)
        results = function(*copier(args), **copier(kwargs))
        copier.copy_back()
        return Copier("cpu")(results)


def is_beyond_this_gpu(error):
    """Cards with 99 KB of shared memory refuse the largest fp32 heads."""
    if "this GPU has too little shared memory" not in str(error) or not torch.cuda.is_available():
        return False
    return torch.cuda.get_device_properties().shared_memory_per_block_optin < 100 * 1024


@functools.cache
def load(name):
    if name == "emulator":
        torch.ops.load_library(emulator_path())
        return Backend(name, "cpu", torch.ops.decodeops_emulated)
    return Backend(name, "cuda" if name == "cuda" else "cpu", decodeops)


@functools.cache
def emulator_path():
    return os.environ.get("DECODEOPS_EMULATOR") or _build_emulator()


def _build_emulator():
    build = ROOT / "build" / "emulator"
    build.mkdir(parents=True, exist_ok=True)
    # pip's cmake and ninja lie beside the interpreter, which an inactive environment leaves off the path.
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    }
    configure = [
        "cmake",
        "-S",
        ROOT / "tests" / "emulator",
        "-B",
        build,
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    with FileLock(build / "lock"):
        for command in (configure, ["cmake", "--build", build, f"-j{os.cpu_count()}"]):
            if subprocess.run(command, env=environment, check=False).returncode:
                pytest.fail("the emulator did not build; see the captured output", pytrace=False)
    return str(build / "libdecodeops_emulated.so")


def params(*names):
    return [pytest.param(name, marks=[pytest.mark.cuda] * (name == "cuda")) for name in names]


def on(*names):
    """Restricts a test's `backend` fixture."""
    return pytest.mark.parametrize("backend", params(*names), indirect=True)


on_kernels = on("emulator", "cuda")
on_public_ops = on("reference", "cuda")  # The emulator's ops lack fakes, wrappers and the layers above
