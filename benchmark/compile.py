"""Times each replacement that the torch.compile back end can make, beside plain torch.compile."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmark.case import Case, normal
from benchmark.cases.sampling import VOCABULARY
from benchmark.contenders import Call
from benchmark.results import Measurement
from benchmark.timing import measure
from decodeops.integrations.torch_compile import Backend

DEVICE = "cuda"
EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class Compiled(Case):
    """A function of random tensors, which returns a tuple. Its first result is the one that is checked."""

    function: Callable[..., tuple[Tensor, ...]]
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype = torch.bfloat16

    @property
    def bytes_moved(self) -> int:
        return sum(torch.Size(shape).numel() for shape in self.shapes) * self.dtype.itemsize

    def make_inputs(self, generator: torch.Generator) -> list[Tensor]:
        return [normal(generator, *shape, dtype=self.dtype) for shape in self.shapes]

    def reference(self, inputs: list[Tensor]) -> Tensor:
        return self.function(*(x.float() for x in inputs))[0]

    def error(self, result: tuple[Tensor, ...], expected: Tensor) -> float:
        if expected.is_floating_point():
            return super().error(result[0], expected)
        return float((result[0] != expected).any())


def attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor]:
    return (F.scaled_dot_product_attention(q, k, v, enable_gqa=True),)


def greedy(logits: Tensor) -> tuple[Tensor]:
    return (logits.argmax(dim=-1),)


def gumbel_max(logits: Tensor, noise: Tensor) -> tuple[Tensor]:
    return greedy(2 * logits + noise)


def norm(x: Tensor, weight: Tensor) -> tuple[Tensor]:
    wide = x.float()
    return (weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype),)


def add_and_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    residual = residual + x
    return *norm(residual, weight), residual


def _attention(batch: int, keys: int, kv_heads: int = 8, dtype: torch.dtype = torch.bfloat16) -> Compiled:
    cache = (batch, kv_heads, keys, 128)
    name = f"attention {batch}x{keys} 32/{kv_heads}" + " fp32" * (dtype == torch.float32)
    return Compiled(name=name, function=attend, shapes=((batch, 32, 1, 128), cache, cache), dtype=dtype)


def _rows(name: str, function: Callable[..., Any], *shapes: tuple[int, ...], **options: Any) -> Compiled:
    rows, columns = shapes[0]
    name = f"{name} {rows}x{columns}"
    return Compiled(name=name, function=function, shapes=shapes, from_l2=rows <= 16, **options)


_logits = partial(_rows, dtype=torch.float32)

# Some lie on each side of the back end's thresholds.
CASES = [
    _attention(1, 512),
    _attention(1, 32768),
    _attention(16, 1024),
    _attention(16, 1024, kv_heads=32),
    _attention(1, 4096, kv_heads=32, dtype=torch.float32),
    _logits("argmax", greedy, (1, 4096)),
    _logits("argmax", greedy, (1, 16384)),
    _logits("argmax", greedy, (1, VOCABULARY)),
    _logits("argmax", greedy, (256, VOCABULARY)),
    _logits("argmax after noise", gumbel_max, *[(64, VOCABULARY)] * 2),
    _logits("argmax after noise", gumbel_max, *[(256, VOCABULARY)] * 2),
    _rows("norm", norm, (16, 1024), (1024,)),
    _rows("norm", norm, (16, 4096), (4096,)),
    _rows("norm", norm, (8192, 4096), (4096,)),
    _rows("norm after add", add_and_norm, (16, 4096), (16, 4096), (4096,)),
]


def _row(case: Compiled) -> tuple[str, bool]:
    """The case's line of the table, and whether both results were right."""
    inputs = case.make_inputs(torch.Generator(DEVICE).manual_seed(0))
    expected = case.reference(inputs)
    torch.compiler.reset()
    default, always = Backend(), Backend(always=True)

    def compiled(backend: Any) -> Callable[..., Any]:
        function = torch.compile(case.function, backend=backend, fullgraph=True, dynamic=False)
        function(*inputs)
        return function

    def cell(measurement: Measurement) -> str:
        if not measurement.ok:
            return measurement.note
        return f"{measurement.microseconds:.1f} / {measurement.spaced_microseconds:.1f}"

    plain, ours = (
        measure(case, Call(compiled(backend), inputs), expected) for backend in ("inductor", always)
    )
    compiled(default)
    decision = "replaced" if default.replaced else "; ".join(reason for _, reason in default.kept)
    right = plain.ok and ours.ok and always.replaced.total() == 1
    return f"| {case.name} | {cell(plain)} | {cell(ours)} | {decision} |", right


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmark.compile", description=__doc__)
    parser.add_argument("--cases", default="*", help="a glob pattern, such as 'norm*'")
    pattern = parser.parse_args().cases
    if not (cases := [case for case in CASES if fnmatch(case.name, pattern)]):
        parser.error(f"no case matches {pattern!r}")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")

    torch.cuda.set_stream(torch.cuda.Stream())
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Microseconds, back to back / spaced.\n"
    )
    print("| Case | torch.compile | Replaced | By default |\n| --- | --- | --- | --- |")
    failures = 0
    for case in cases:
        line, right = _row(case)
        print(line, flush=True)
        failures += not right
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
