"""The error on a GPU for which the library has no code."""

import os
import subprocess
import sys

import pytest
import torch

# Allocating launches none of torch's kernels, which the driver would not load either.
SCRIPT = """
import torch, decodeops

logits = torch.empty(8, device="cuda")
for _ in range(2):
    try:
        decodeops.argmax(logits)
    except RuntimeError as error:
        print(error)
"""


@pytest.mark.cuda
def test_each_call_says_how_to_rebuild():
    """The driver is told to ignore machine code and not to compile PTX, which leaves it nothing."""
    environment = os.environ | {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    major, minor = torch.cuda.get_device_capability(0)
    assert output.count(f"but cuda:0 is sm_{major}{minor}. Rebuild it") == 2, output
    assert f"TORCH_CUDA_ARCH_LIST={major}.{minor} pip install" in output
