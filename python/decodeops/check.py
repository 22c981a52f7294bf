"""`decodeops check`: runs each op against its reference, and tries the plugins in any installed engine."""

import os
import subprocess
import sys
from importlib import metadata

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import decodeops
from decodeops import _library, _samples, reference
from decodeops._samples import Arguments

_ENGINES = {
    "vllm": ("vllm.general_plugins", "VLLM_PLUGINS"),
    "sglang": ("sglang.srt.plugins", "SGLANG_PLUGINS"),
}
_IMPORT_SECONDS = 300


def check(device: str) -> bool:
    """Prints a line for each op, and returns whether all of them matched."""
    facts = {"decodeops": decodeops.__version__, "torch": torch.__version__, **_library.build_info()}
    for name, fact in {**facts, "device": _describe(device)}.items():
        print(f"{name:28}{fact}")
    print()

    passed = True
    for op, args in _samples.by_op().items():
        try:
            _compare(op, args, device)
            print(f"{op:28}ok")
        except (AssertionError, RuntimeError) as error:
            print(f"{op:28}FAILED: {error}")
            passed = False
    print()
    for engine in _ENGINES:
        print(f"{engine:28}{_describe_engine(engine)}")
    return passed


def _describe_engine(engine: str) -> str:
    try:
        version = metadata.version(engine)
    except metadata.PackageNotFoundError:
        return "not installed"
    obstacle = _obstacle_in(engine)
    return f"{version}: the plugin " + (f"does not register: {obstacle}" if obstacle else "registers")


def _obstacle_in(engine: str) -> str | None:
    group, variable = _ENGINES[engine]
    if not metadata.entry_points(group=group, name="decodeops"):
        return "decodeops has no entry points here, so install it with pip"
    if "decodeops" not in map(str.strip, os.environ.get(variable, "decodeops").split(",")):
        return f"{variable} does not list decodeops"
    # In a process of its own, since an engine changes the one that imports it.
    command = [sys.executable, "-c", f"from decodeops.integrations.{engine} import install; install()"]
    try:
        result = subprocess.run(
            command,
            env=os.environ | {"DECODEOPS": "1"},
            capture_output=True,
            text=True,
            timeout=_IMPORT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"the engine did not load in {_IMPORT_SECONDS} s"
    lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
    return lines[-1] if result.returncode else None


def _describe(device: str) -> str:
    if device == "cpu":
        return "CPU, where the ops use their references: the kernels were not run"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors"


def _compare(op: str, args: Arguments, device: str) -> None:
    destinations = _library.destinations(op)
    inputs = {name: value for name, value in args.items() if name not in destinations}
    expected = _results(reference, op.removesuffix("_out"), inputs, "cpu")
    actual = _results(decodeops, op, args, device)
    for result, right in zip(actual, expected, strict=True):
        # Two fp16 ulps of values near 1, which the samples' results are. Ids, codes and FP8 must be equal.
        tolerance = 2e-3 if right.is_floating_point() and right.element_size() > 1 else 0
        torch.testing.assert_close(result.cpu(), right, rtol=tolerance, atol=tolerance)


def _results(module: object, op: str, args: Arguments, device: str) -> list[Tensor]:
    """What the op returns, or else writes to, when it is run on copies of the arguments."""
    args = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), args)
    returned = getattr(module, op)(**args)
    return tree_leaves(
        [args[name] for name in _library.written_arguments(op)] if returned is None else returned
    )
