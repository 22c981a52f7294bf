"""What the adapters of expert layers share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from benchmark.cases.experts import ExpertInputs, ExpertLayer
from benchmark.contenders import Call


def routed_call(
    case: ExpertLayer,
    inputs: ExpertInputs,
    run: Callable[..., Tensor],
    *stacks: Tensor | None,
    **options: Any,
) -> Call:
    """A call of `run(ids, *stacks)` that rotates through the case's turns."""
    first, *others = ((ids.clone(), *stacks) for ids in inputs.ids)  # a slice might not be aligned
    return Call(run, first, bytes_read=case.bytes_moved, alternatives=others, **options)
