"""Quantised stand-ins for the modules in which transformers' models hold their experts in stacks."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from decodeops.formats.fusion import join_rows, split_rows
from decodeops.linear.experts import ExpertStack, expert_layer, expert_product, stack_experts
from decodeops.linear.modules import Matrix, PackedLinear

Expert = dict[str, PackedLinear]  # By projection: "gate_proj" if there is a gate, "up_proj" and "down_proj"

_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "ReLUSquaredActivation": "relu2",
}


def stacks_of(module: nn.Module) -> dict[str, tuple[str, ...]]:
    """The projections in each stack. Empty unless the module is experts with nothing else to them."""
    if not hasattr(module, "has_gate") or getattr(module, "has_post_expert_norm", False):
        return {}
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    biases = [f"{name}_bias" for name in names if module.has_bias]
    is_plain = module.state_dict().keys() == {*names, *biases}
    return {name: _STACKS[name] for name in names} if is_plain else {}


def unstack(module: Any, name: str, stack: Tensor) -> Iterator[dict[str, Tensor]]:
    """Each expert's matrices [N, K], or biases, as views of a tensor of the module."""
    return split_stack(module, name, stack.mT if stack.dim() == 3 and module.is_transposed else stack)


def split_stack(module: Any, name: str, stack: Tensor) -> Iterator[dict[str, Tensor]]:
    """`unstack` of any [E, N, ...]."""
    projections = _STACKS[name.removesuffix("_bias")]
    for rows in stack:
        count = len(projections)
        parts = rows.chunk(count) if module.is_concatenated else [rows[i::count] for i in range(count)]
        yield dict(zip(projections, parts, strict=True))


def shapes_of(module: nn.Module) -> dict[str, torch.Size]:
    """[N, K] of each of an expert's projections."""
    firsts = [next(unstack(module, name, module.get_parameter(name))) for name in stacks_of(module)]
    return {name: matrix.shape for first in firsts for name, matrix in first.items()}


class PackedExperts(nn.Module):
    """Called as transformers calls its own: with x [T, hidden], and ids and routing weights [T, top_k]."""

    def __init__(self, stock: Any, num_experts: int) -> None:
        super().__init__()
        self.num_experts, self.is_interleaved = num_experts, stock.has_gate and not stock.is_concatenated
        self.first = ("gate_proj", "up_proj") if stock.has_gate else ("up_proj",)
        husk = copy.copy(stock)  # It has the settings of the gate, and none of the weights
        vars(husk).update(_parameters={}, _buffers={})
        for name in ("forward", "_old_forward", "_hf_hook"):
            vars(husk).pop(name, None)
        self.gate: Callable[[Tensor], Tensor] = (
            partial(type(stock)._apply_gate, husk) if stock.has_gate else stock.act_fn
        )

    def activate(self, x: Tensor) -> Tensor:
        """The model's own function, of gates that precede their ups."""
        return self.gate(join_rows(x.chunk(2, dim=-1), dim=-1, gated=True) if self.is_interleaved else x)

    def matrices(self) -> Iterator[tuple[int, str, Matrix]]:
        """Each expert's number, with each of its projections by name."""
        raise NotImplementedError


class StackedExperts(PackedExperts):
    """Runs on `moe_gemv`, so it can be compiled and captured."""

    def __init__(self, stock: Any, experts: Sequence[Expert]) -> None:
        super().__init__(stock, len(experts))
        self.gate_up, self.down = _stack(experts, self.first), _stack(experts, ["down_proj"])
        self.batch_invariant = experts[0]["down_proj"].batch_invariant
        self.fusions = _fusions(stock)
        schemes = {getattr(layer, "quantize_x", None) for expert in experts for layer in expert.values()}
        self.quantize_x = schemes.pop() if len(schemes) == 1 else None
        if self.quantize_x == "tensor":
            self.gate_up.x_scale = _largest_input_scale(experts, self.first)
            self.down.x_scale = _largest_input_scale(experts, ["down_proj"])

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, gate_up, down = hidden_states, self.gate_up.weights(), self.down.weights()
        mode: dict[str, Any] = {"batch_invariant": self.batch_invariant, "quantize_x": self.quantize_x}
        scales = (self.gate_up.x_scale, self.down.x_scale) if self.quantize_x == "tensor" else (None, None)
        if self.fusions is not None:
            return expert_layer(
                x, gate_up, down, top_k_weights, top_k_index, x_scales=scales, **self.fusions, **mode
            )
        inner = self.activate(expert_product(gate_up, x, top_k_index, x_scales=scales[0], **mode)).to(x.dtype)
        return expert_product(
            down, inner, top_k_index, x_scales=scales[1], routing_weights=top_k_weights, **mode
        )

    def matrices(self) -> Iterator[tuple[int, str, Matrix]]:
        for stack, names in [(self.gate_up, self.first), (self.down, ("down_proj",))]:
            for expert in range(self.num_experts):
                parts = split_rows(stack.matrix(expert), [stack.weight.shape[1] // len(names)] * len(names))
                for index, name in enumerate(names):
                    bias = None if stack.bias is None else stack.bias[expert].chunk(len(names))[index]
                    yield expert, name, Matrix(parts[index], bias, self.quantize_x, stack.x_scale)


class ListedExperts(PackedExperts):
    """Runs the experts in use one by one, for what `moe_gemv` cannot take. The host reads the ids."""

    def __init__(self, stock: Any, experts: Sequence[Expert]) -> None:
        super().__init__(stock, len(experts))
        self.experts: Any = nn.ModuleList(map(nn.ModuleDict, experts))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        out = torch.zeros_like(hidden_states, dtype=torch.float32)
        for number in top_k_index[top_k_index < self.num_experts].unique().tolist():
            expert, (tokens, choices) = self.experts[number], torch.where(top_k_index == number)
            x = hidden_states[tokens]
            inner = self.activate(torch.cat([expert[name](x) for name in self.first], dim=-1))
            out[tokens] += expert["down_proj"](inner).float() * top_k_weights[tokens, choices, None]
        return out.to(hidden_states.dtype)

    def matrices(self) -> Iterator[tuple[int, str, Matrix]]:
        for number, expert in enumerate(self.experts):
            yield from ((number, name, layer._as_matrix()) for name, layer in expert.items())


def experts_for(stock: nn.Module, experts: Sequence[Expert], dtype: torch.dtype) -> PackedExperts:
    """What takes the place of `stock` in a model whose activations have this dtype."""
    if dtype.itemsize == 2:
        try:
            return StackedExperts(stock, experts)
        except ValueError:
            pass  # Activation order, or formats that differ
    return ListedExperts(stock, experts)


def _stack(experts: Sequence[Expert], names: Sequence[str]) -> ExpertStack:
    layers = {f"{number}.{name}": expert[name] for number, expert in enumerate(experts) for name in names}
    stacked = stack_experts({name: layer._as_stored() for name, layer in layers.items()}, len(experts))
    biases: list[Tensor] = [layer.bias for layer in layers.values() if layer.bias is not None]
    if not any(bias.any() for bias in biases):  # AutoGPTQ gives every layer one
        return ExpertStack(stacked)
    if len(biases) != len(layers):
        raise ValueError("only some of the experts have a bias")
    return ExpertStack(stacked._replace(bias=torch.cat(biases).view(len(experts), -1)))


def _largest_input_scale(experts: Sequence[Expert], names: Sequence[str]) -> Tensor:
    """All experts share one quantised x, as in the engines."""
    return torch.stack([expert[name].get_buffer("input_scale") for expert in experts for name in names]).amax(
        dim=0
    )


def _fusions(stock: Any) -> dict[str, Any] | None:
    """`expert_layer`'s keywords for the model's gate, if it has that one."""
    if type(stock).__name__ == "GptOssExperts" and stock.alpha == 1.702:
        return {"activation": "swiglu_oai", "gate_limit": stock.limit}
    activation = _ACTIVATIONS.get(type(getattr(stock, "act_fn", None)).__name__)
    is_default = stock.is_concatenated and stock._apply_gate.__name__ == "_default_apply_gate"
    return {"activation": activation, "gated": stock.has_gate} if activation and is_default else None
