"""Which matrices of a transformers model are quantised as they are read, and how."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache

from torch import Tensor, nn

from decodeops.formats import compressed, quantize_fp8
from decodeops.formats._checks import K_MULTIPLE, check_group_size, check_weight
from decodeops.formats.checkpoints import Packed
from decodeops.formats.int4 import round_to_int4
from decodeops.formats.nvfp4 import quantize_nvfp4_together
from decodeops.linear._stored_names import StoredNames
from decodeops.linear.placement import is_router
from decodeops.linear.routed import shapes_of, stacks_of
from decodeops.linear.swap import fusable, linear_layers, matching, reasons_to_leave

FORMATS = "int4", "nvfp4", "fp8"


@dataclass(frozen=True)
class Recipe:
    """`DecodeopsConfig` describes the fields."""

    weights: str = "int4"
    group_size: int | None = 128
    symmetric: bool | None = None
    search: bool = False
    skip: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.weights not in FORMATS:
            raise ValueError(f"weights must be {' or '.join(map(repr, FORMATS))}, got {self.weights!r}")
        check_group_size("INT4", self.group_size, K_MULTIPLE)
        if self.weights != "int4" and (self.group_size, self.symmetric, self.search) != (128, None, False):
            raise ValueError(f"the group size, symmetry and search are INT4's, got them with {self.weights}")


class Rounding:
    """A recipe, applied to a model that may be on the meta device.

    Attributes:
        inputs: K of each chosen module. For a module of experts, that of each of its projections.
        left: The reason for each linear layer, or module of experts, that stays as it is.
        layout: That of all the results.
    """

    def __init__(self, recipe: Recipe, names: StoredNames) -> None:
        self.recipe, model = recipe, names.model
        linears = linear_layers(model)
        experts = {name: each for name, each in model.named_modules() if hasattr(each, "down_proj")}
        experts = {name: each for name, each in experts.items() if isinstance(each.down_proj, nn.Parameter)}
        left = {name: "it is the head" for name in linears if linears[name] is model.get_output_embeddings()}
        left |= {name: "it is a router" for name in linears if is_router(model, name)}
        left |= {name: "the model reads its weight" for name in linears if _is_read(model, name)}
        left |= {name: "kept in fp32" for each in names.kept_in_fp32() if (name := _owner(each)) in linears}
        left |= {name: reason for name, each in experts.items() if (reason := _unfit(each))}
        left |= dict.fromkeys(matching(recipe.skip, [*linears, *experts]), "skipped")
        self.left = reasons_to_leave(model, K_MULTIPLE, left, untie=False)
        self.inputs = {name: [each.in_features] for name, each in linears.items() if name not in self.left}
        self.experts = {name: each for name, each in experts.items() if name not in self.left}
        self.inputs |= {name: [k for _, k in shapes_of(each).values()] for name, each in self.experts.items()}
        if not self.inputs:
            raise ValueError(f"{type(model).__name__} has no layer that can be quantised")

        self.layout = {"nvfp4": compressed.NVFP4, "fp8": compressed.FP8_ROWS}.get(recipe.weights) or (
            compressed.int4_layout(
                {(recipe.group_size or k, k) for each in self.inputs.values() for k in each},
                # Stock transformers reads no experts that have zero points.
                symmetric=bool(self.experts) if recipe.symmetric is None else recipe.symmetric,
            )
        )

    def batches(self, inputs: Mapping[str, int]) -> list[list[str]]:
        """Splits layers, which are given with their K, into those that must be rounded in one call."""
        return fusable(inputs) if self.layout == compressed.NVFP4 else [[name] for name in inputs]

    def round(self, matrices: Mapping[str, Tensor]) -> dict[str, Packed]:
        for name, matrix in matrices.items():
            check_weight(name, matrix, {2: "[N, K]"})
        if self.layout == compressed.NVFP4:
            return dict(zip(matrices, quantize_nvfp4_together([*matrices.values()]), strict=True))
        if self.layout == compressed.FP8_ROWS:
            return {name: quantize_fp8(matrix.contiguous()) for name, matrix in matrices.items()}
        size, symmetric, search = self.layout.group_size, self.layout.symmetric, self.recipe.search
        return {
            name: round_to_int4(matrix.contiguous(), size or matrix.shape[1], symmetric, search)
            for name, matrix in matrices.items()
        }


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _is_read(model: nn.Module, name: str) -> bool:
    """As in Mamba's mixers and DeepSeek's indexer. Nothing but the source tells before the model runs."""
    owner, _, own = name.rpartition(".")
    owner_type: type = type(model.get_submodule(owner))
    return f"self.{own}.weight" in _source(owner_type)


@cache
def _source(module_type: type) -> str:
    return inspect.getsource(module_type) if module_type.__module__.startswith("transformers.") else ""


def _unfit(experts: nn.Module) -> str | None:
    if not stacks_of(experts):
        return f"it is a {type(experts).__name__}"
    if any(inputs % K_MULTIPLE for _, inputs in shapes_of(experts).values()):
        return f"its inputs are no multiple of {K_MULTIPLE}"
    return None
