"""What is stored with a result, so that its run can be repeated."""

import os
import re
import subprocess

_SETTING = re.compile(
    r"(CUBLAS|CUDA|CUDNN|DECODEOPS|DG|FLASHINFER|HUMMING|NCCL|OMP|PYTORCH|SGLANG|SGL|TRITON|VLLM)_|TORCH"
)
_SECRET = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)(_|$)")  # such as VLLM_API_KEY: results are published


def environment() -> dict[str, str]:
    """The variables that CUDA, torch, decodeops or a peer may read."""
    names = (name for name in os.environ if _SETTING.match(name) and not _SECRET.search(name))
    return {name: os.environ[name] for name in sorted(names)}


def driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).split()[0]
