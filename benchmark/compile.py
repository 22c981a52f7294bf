"""Times each replacement that the torch.compile back end can make, beside plain torch.compile."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmark.case import Case, normal
from benchmark.cases.sampling import VOCABULARY
from benchmark.conditions import NOT_MEASURED, Conditions, pause
from benchmark.contenders import Call
from benchmark.results import RESULTS_FOLDER
from benchmark.tables import ratio, table
from benchmark.timing import measure
from decodeops.integrations.torch_compile import Backend

DEVICE = "cuda"
EPS = 1e-6
FILE_NAME = "compile.json"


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


class Versions(NamedTuple):
    """A case's function as Inductor compiles it, and with the replacement made."""

    plain: Callable[..., Any]
    replaced: Callable[..., Any]
    by_default: str  # What the back end decides by itself


def _inputs(case: Compiled) -> list[Tensor]:
    return case.make_inputs(torch.Generator(DEVICE).manual_seed(0))


def _compile(case: Compiled) -> Versions:
    inputs, default, always = _inputs(case), Backend(), Backend(always=True)

    def compiled(backend: Any) -> Callable[..., Any]:
        function = torch.compile(case.function, backend=backend, fullgraph=True, dynamic=False)
        function(*inputs)
        return function

    plain, replaced, _ = map(compiled, ("inductor", always, default))
    if always.replaced.total() != 1:
        raise RuntimeError(f"{case.name}: the back end must make one replacement, got {always.replaced}")
    return Versions(plain, replaced, "Replaced" if default.replaced else "Kept")


def _time(case: Compiled, versions: Versions) -> dict[str, Any]:
    inputs = _inputs(case)
    expected = case.reference(inputs)

    def microseconds(function: Callable[..., Any]) -> float:
        measurement = measure(case, Call(function, inputs), expected)
        if not (measurement.ok and measurement.microseconds):
            raise RuntimeError(f"{case.name}: {measurement.note}")
        return round(measurement.microseconds, 2)

    times = {"plain": microseconds(versions.plain), "replaced": microseconds(versions.replaced)}
    return {"case": case.name, **times, "by_default": versions.by_default}


def section(folder: Path = RESULTS_FOLDER) -> str:
    """The stored run as Markdown."""
    if not (folder / FILE_NAME).exists():
        return NOT_MEASURED
    run = json.loads((folder / FILE_NAME).read_text())
    rows = [
        {
            "Case": row["case"],
            "torch.compile, us": f"{row['plain']:.1f}",
            "Replaced, us": f"{row['replaced']:.1f}",
            "Speed-up": ratio(row["plain"] / row["replaced"]),
            "By default": row["by_default"],
        }
        for row in run["cases"]
    ]
    return f"{table(rows)}\n\n{Conditions(**run['conditions']).sentence()}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.compile", description=__doc__)
    option = parser.add_argument
    option("--cases", help="a glob pattern, such as 'norm*'")
    option("--pause", action="store_true", help="wait for Enter between compiling and timing")
    option("--out", type=Path, help="default: benchmark/results, or build/compile with --cases")
    options = parser.parse_args()
    if not (cases := [case for case in CASES if fnmatch(case.name, options.cases or "*")]):
        parser.error(f"no case matches {options.cases!r}")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    folder = options.out or (Path("build/compile") if options.cases else RESULTS_FOLDER)
    folder.mkdir(parents=True, exist_ok=True)

    torch.cuda.set_stream(torch.cuda.Stream())
    torch._dynamo.config.recompile_limit = 3 * len(
        cases
    )  # Cases share functions, and each has three back ends
    compiled = [_compile(case) for case in cases]
    if options.pause:
        pause()
    run = {
        "conditions": Conditions.current(parser.prog)._asdict(),
        "cases": list(map(_time, cases, compiled)),
    }
    (folder / FILE_NAME).write_text(json.dumps(run, indent=1) + "\n")
    print(section(folder))


if __name__ == "__main__":
    main()
