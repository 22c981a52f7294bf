"""`decodeops check`: runs each op against its reference."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import decodeops
from decodeops import _library, _samples, reference
from decodeops._samples import Arguments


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
    return passed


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
