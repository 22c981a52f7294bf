"""What a result is stored with, so that a reader can repeat it."""

import datetime
import shlex
import sys
from importlib import metadata
from typing import NamedTuple

import torch

import decodeops
from benchmark import provenance

NOT_MEASURED = "No run has been stored."
_LIBRARIES = "vllm", "sglang", "sglang-kernel", "flashinfer-python", "triton"


class Conditions(NamedTuple):
    date: str
    device: str
    versions: dict[str, str]
    command: str
    environment: dict[str, str]

    @classmethod
    def current(cls, program: str, *required: str) -> "Conditions":
        """`required` names more libraries, which must be installed."""
        versions = {"decodeops": decodeops.__version__, "torch": str(torch.__version__)}
        versions |= {name: metadata.version(name) for name in _LIBRARIES if is_installed(name)}
        versions |= {name: metadata.version(name) for name in required}
        versions["driver"] = provenance.driver_version()
        command = " ".join([program, *map(shlex.quote, sys.argv[1:])])
        today = datetime.date.today().isoformat()
        return cls(today, torch.cuda.get_device_name(), versions, command, provenance.environment())

    def sentence(self) -> str:
        versions = ", ".join(f"{library} {version}" for library, version in self.versions.items())
        return f"Measured on one {self.device} on {self.date}, with {versions}."


def is_installed(distribution: str) -> bool:
    return any(metadata.distributions(name=distribution))


def pause() -> None:
    input("Ready. Press Enter to start timing, once nothing else is using the GPU.\n")
