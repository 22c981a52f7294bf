"""Linear layers that hold 4-bit or 8-bit weights. They are for inference, and have no gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from decodeops._dtypes import FLOATS
from decodeops.formats import Fp8Weight, Int4Weight, Mxfp4Weight, Nvfp4Weight, fp8, quantize_nvfp4
from decodeops.formats._checks import K_MULTIPLE, check_group_size, check_weight
from decodeops.formats.checkpoints import Packed
from decodeops.formats.int4 import round_to_int4, with_inferable_groups
from decodeops.linear._buffers import PackedBuffers
from decodeops.ops.gemv import fp4_gemv, gemv_int4
from decodeops.ops.scaled import scaled_gemv
from decodeops.reference.codes import MXFP4_BLOCK, NVFP4_BLOCK, Quantization

Device = torch.device | str | None


class Matrix(NamedTuple):
    """All that a checkpoint holds of a layer."""

    packed: Packed
    bias: Tensor | None
    quantize_x: Quantization | None = None
    input_scale: Tensor | None = None


class PackedLinear(PackedBuffers):
    """What the layers share. Their buffers are the packed weight, and no cast of a model changes them.

    Attributes:
        batch_invariant: Gives a row the same bits whatever the rest of the batch.
        constant_weights: Off by default. It is the owner's promise that nothing in a compiled or captured
            graph writes the buffers, which may then be read while the previous kernel ends.
    """

    codes: Tensor
    scales: Tensor
    bias: nn.Parameter | None
    k_multiple = K_MULTIPLE

    def __init__(
        self, in_features: int, out_features: int, bias: bool, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        if in_features <= 0 or in_features % self.k_multiple:
            raise ValueError(
                f"{type(self).__name__}: in_features must be a positive multiple of {self.k_multiple}, "
                f"got {in_features}"
            )
        self.in_features, self.out_features = in_features, out_features
        self.batch_invariant = self.constant_weights = False
        # Models look at `weight` for a dtype to cast to, and float checkpoints would be copied into it.
        self.register_parameter("weight", None)
        self.register_parameter("bias", None)
        if bias:
            self.bias = nn.Parameter(
                torch.zeros(out_features, device=device, dtype=dtype), requires_grad=False
            )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )

    def _as_stored(self) -> Packed:
        """The buffers as they are. `packed` may restate an INT4 layer's groups."""
        raise NotImplementedError

    def _as_matrix(self) -> Matrix:
        return Matrix(self._as_stored(), self.bias)

    def _fill(self, bias: Tensor | None, batch_invariant: bool, **buffers: Tensor | None) -> None:
        """Puts real tensors in the place of the buffers' blanks."""
        if bias is not None:
            self.bias = nn.Parameter(bias.detach(), requires_grad=False)
        for name, tensor in buffers.items():
            setattr(self, name, tensor)
        self.batch_invariant = batch_invariant
        self._settle()

    def _call_options(self) -> dict[str, Any]:
        # An eager call follows anything at all, such as a hook that has just written the weights. It would
        # gain little from the promise anyway, since the host rarely keeps ahead of these kernels.
        in_graph = torch.compiler.is_compiling() or (
            self.codes.is_cuda and torch.cuda.is_current_stream_capturing()
        )
        return {
            "constant_weights": self.constant_weights and in_graph,
            "batch_invariant": self.batch_invariant,
        }

    def _settle(self) -> None:
        """Follows a write of the buffers with an ordinary kernel, which cannot start until it is complete.

        A GEMV may start early, but not before the kernel that precedes it has started.
        """
        if self.codes.is_cuda:
            self.codes.new_ones(1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedLinear":
        super()._apply(fn, recurse)
        self._settle()
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        state = {
            key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)
        }
        self._admit(state, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._settle()

    def _admit(self, state: dict[str, Any], prefix: str) -> None:
        """Raises before anything changes. torch would convert dtypes, and load what fits before it raises."""
        for name, own in (self._buffers | {"bias": self.bias}).items():
            if (loaded := state.get(name)) is None:
                continue
            if own is None:
                raise RuntimeError(f"Unexpected key {prefix}{name}: the layer was made without it")
            if name != "bias" and loaded.dtype != own.dtype:
                raise RuntimeError(f"{prefix}{name} must be {own.dtype}, got {loaded.dtype}")
            if loaded.shape != own.shape:
                raise RuntimeError(
                    f"{prefix}{name} must be of shape {list(own.shape)}, got {list(loaded.shape)}"
                )


class Int4Linear(PackedLinear):
    """`gemv_int4` as a layer. The constructor gives one of zeros, into which a state dict can be loaded."""

    zeros: Tensor | None
    x_perm: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group_size: int | None = 128,
        symmetric: bool = True,
        activation_order: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.group_size = check_group_size("Int4Linear", group_size, in_features)
        groups = (out_features, -(-in_features // self.group_size))
        order = torch.arange(in_features, dtype=torch.int32, device=device)
        self.register_buffer("codes", order.new_zeros(out_features, in_features // 8))
        self.register_buffer("scales", torch.zeros(groups, device=device, dtype=dtype))
        self.register_buffer("zeros", None if symmetric else order.new_zeros(groups, dtype=torch.int8))
        self.register_buffer("x_perm", order if activation_order else None)
        self._settle()

    @classmethod
    def from_packed(
        cls, packed: Int4Weight, bias: Tensor | None = None, *, batch_invariant: bool = False
    ) -> "Int4Linear":
        """A layer that holds the given tensors, such as `formats.from_checkpoint` returns."""
        outputs, words = packed.weight.shape
        layer = cls(8 * words, outputs, bias=False, group_size=packed.group_size, device="meta")
        x_perm = None if packed.x_perm is None else packed.x_perm.int()
        layer._fill(
            bias,
            batch_invariant,
            codes=packed.weight,
            scales=packed.scales,
            zeros=packed.zeros,
            x_perm=x_perm,
        )
        return layer

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        group_size: int | None = 128,
        symmetric: bool = True,
        search: bool = False,
        batch_invariant: bool = False,
    ) -> "Int4Linear":
        """Rounds as `formats.quantize_int4` does. A layer on the meta device gives an empty one."""
        if linear.weight.is_meta:
            sizes, dtype = (linear.in_features, linear.out_features), linear.weight.dtype
            blank = cls(*sizes, group_size=group_size, symmetric=symmetric, device="meta", dtype=dtype)
            packed = blank._as_stored()
        else:
            check_weight("Int4Linear", linear.weight, {2: "[N, K]"})
            size = check_group_size("Int4Linear", group_size, linear.in_features)
            packed = round_to_int4(linear.weight, size, symmetric, search)
        return cls.from_packed(packed, linear.bias, batch_invariant=batch_invariant)

    @property
    def packed(self) -> Int4Weight:
        return with_inferable_groups(self._as_stored())

    def _as_stored(self) -> Int4Weight:
        return Int4Weight(self.codes, self.scales, self.zeros, self.group_size, self.x_perm)

    def forward(self, x: Tensor, bias: Tensor | None = None, **fusions: Any) -> Tensor:
        """`bias` stands in for the layer's own. `fusions` are the op's, such as `gated` and `residual`."""
        return gemv_int4(
            self.codes,
            self.scales,
            x,
            self.zeros,
            self.bias if bias is None else bias,
            group_size=self.group_size,
            x_perm=self.x_perm,
            **self._call_options(),
            **fusions,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}, symmetric={self.zeros is None}"

    # With a short last group, the shapes do not tell the group size.
    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.group_size, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.group_size = int(state)

    def _admit(self, state: dict[str, Any], prefix: str) -> None:
        scales = state.get("scales", self.scales)
        # They stay as they were saved, whatever the model's dtype.
        dtype = scales.dtype if scales.dtype in FLOATS else self.scales.dtype
        if dtype != self.scales.dtype:
            state = state | {"scales": torch.empty_like(scales, dtype=self.scales.dtype, device="meta")}
        super()._admit(state, prefix)
        self.scales = self.scales.to(dtype)


class Fp4Linear(PackedLinear):
    """`fp4_gemv` as a layer, with float activations. The constructor gives one of zeros."""

    alpha: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        alpha = torch.ones(out_features, dtype=torch.float32, device=device)  # Fused matrices need one a row
        blocks = (out_features, in_features // NVFP4_BLOCK)
        self.register_buffer("codes", alpha.new_zeros(out_features, in_features // 2, dtype=torch.uint8))
        self.register_buffer("scales", alpha.new_zeros(blocks, dtype=torch.float8_e4m3fn))
        self.register_buffer("alpha", alpha)
        self._settle()

    @classmethod
    def from_packed(
        cls, packed: Nvfp4Weight, bias: Tensor | None = None, *, batch_invariant: bool = False
    ) -> "Fp4Linear":
        """A layer that holds the given tensors, such as `formats.from_checkpoint` returns."""
        if packed.weight.dim() != 2:
            raise ValueError(
                f"Fp4Linear: packed must be one matrix, got codes of {list(packed.weight.shape)}"
            )
        outputs, pairs = packed.weight.shape
        layer = cls(2 * pairs, outputs, bias=False, device="meta")
        alpha = packed.alpha.flatten().expand(outputs).contiguous()
        layer._fill(
            bias,
            batch_invariant,
            codes=packed.weight.view(torch.uint8),
            scales=packed.weight_scales,
            alpha=alpha,
        )
        return layer

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, batch_invariant: bool = False) -> "Fp4Linear":
        """Quantises with `formats.quantize_nvfp4`. A layer on the meta device gives an empty one."""
        if linear.weight.is_meta:
            packed = cls(linear.in_features, linear.out_features, device="meta").packed
        else:
            packed = quantize_nvfp4(linear.weight)
        return cls.from_packed(packed, linear.bias, batch_invariant=batch_invariant)

    @property
    def packed(self) -> Nvfp4Weight:
        return self._as_stored()

    def _as_stored(self) -> Nvfp4Weight:
        return Nvfp4Weight(self.codes, self.scales, self.alpha)

    def forward(self, x: Tensor, bias: Tensor | None = None, **fusions: Any) -> Tensor:
        """`bias` stands in for the layer's own. `fusions` are the op's, such as `gated` and `residual`."""
        bias = self.bias if bias is None else bias
        return fp4_gemv(
            self.codes, self.scales, x, alpha=self.alpha, bias=bias, **self._call_options(), **fusions
        )

    def _buffers_in_fp8(self) -> list[str]:
        return ["scales"]


class Mxfp4Linear(PackedLinear):
    """`fp4_gemv` on a checkpoint's MXFP4 weights, as a layer. The constructor gives one of zeros."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        codes = torch.zeros(out_features, in_features // 2, dtype=torch.uint8, device=device)
        self.register_buffer("codes", codes)
        self.register_buffer("scales", codes.new_zeros(out_features, in_features // MXFP4_BLOCK))
        self._settle()

    @classmethod
    def from_packed(
        cls, packed: Mxfp4Weight, bias: Tensor | None = None, *, batch_invariant: bool = False
    ) -> "Mxfp4Linear":
        """A layer that holds the given tensors, such as `formats.from_checkpoint` returns."""
        outputs, pairs = packed.weight.shape
        layer = cls(2 * pairs, outputs, bias=False, device="meta")
        codes, scales = (each.view(torch.uint8) for each in packed)
        layer._fill(bias, batch_invariant, codes=codes, scales=scales)
        return layer

    @property
    def packed(self) -> Mxfp4Weight:
        return self._as_stored()

    def _as_stored(self) -> Mxfp4Weight:
        return Mxfp4Weight(self.codes, self.scales)

    def forward(self, x: Tensor, bias: Tensor | None = None, **fusions: Any) -> Tensor:
        """`bias` stands in for the layer's own. `fusions` are the op's, such as `gated` and `residual`."""
        bias = self.bias if bias is None else bias
        return fp4_gemv(self.codes, self.scales, x, bias=bias, **self._call_options(), **fusions)


class Fp8Linear(PackedLinear):
    """`scaled_gemv` as a layer, with float activations. The constructor gives one of zeros.

    Attributes:
        quantize_x: The scheme by which x may be rounded to FP8, or None. The loaders set the checkpoint's.
        input_scale: [1], the static scale that "tensor" needs.
    """

    input_scale: Tensor | None
    k_multiple = fp8.K_MULTIPLE

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        block_scales: bool = False,
        quantize_x: Quantization | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        shape = fp8.count_blocks(out_features, in_features) if block_scales else (out_features,)
        self.register_buffer("codes", torch.zeros(out_features, in_features, dtype=fp8.DTYPE, device=device))
        self.register_buffer("scales", torch.ones(shape, dtype=torch.float32, device=device))
        self.quantize_x = quantize_x
        self.register_buffer("input_scale", self.scales.new_ones(1) if quantize_x == "tensor" else None)
        self._settle()

    @classmethod
    def from_packed(
        cls, packed: Fp8Weight, bias: Tensor | None = None, *, batch_invariant: bool = False
    ) -> "Fp8Linear":
        """A layer that holds the given tensors, such as `formats.from_checkpoint` returns."""
        outputs, inputs = packed.weight.shape
        layer = cls(inputs, outputs, bias=False, device="meta")
        layer._fill(bias, batch_invariant, codes=packed.weight, scales=packed.weight_scales)
        return layer

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, batch_invariant: bool = False) -> "Fp8Linear":
        """Quantises with `formats.quantize_fp8`. A layer on the meta device gives an empty one."""
        if linear.weight.is_meta:
            packed = cls(linear.in_features, linear.out_features, device="meta").packed
        else:
            packed = fp8.quantize_fp8(linear.weight)
        return cls.from_packed(packed, linear.bias, batch_invariant=batch_invariant)

    @property
    def packed(self) -> Fp8Weight:
        return self._as_stored()

    def _as_stored(self) -> Fp8Weight:
        return Fp8Weight(self.codes, self.scales)

    def _as_matrix(self) -> Matrix:
        return Matrix(self.packed, self.bias, self.quantize_x, self.input_scale)

    def forward(self, x: Tensor, bias: Tensor | None = None, **fusions: Any) -> Tensor:
        """`bias` stands in for the layer's own. `fusions` are the op's, such as `gated` and `residual`."""
        bias = self.bias if bias is None else bias
        if x.dtype in FLOATS and fusions.setdefault("quantize_x", self.quantize_x) == "tensor":
            fusions.setdefault("x_scales", self.input_scale)
        return scaled_gemv(self.codes, self.scales, x, bias=bias, **self._call_options(), **fusions)

    def _buffers_in_fp8(self) -> list[str]:
        return ["codes"]


_LAYER_TYPES: dict[type, Any] = {
    Int4Weight: Int4Linear,
    Nvfp4Weight: Fp4Linear,
    Mxfp4Weight: Mxfp4Linear,
    Fp8Weight: Fp8Linear,
}


def layer_for(packed: Packed, bias: Tensor | None = None, *, batch_invariant: bool = False) -> PackedLinear:
    """`from_packed` of the class that holds this format."""
    return _LAYER_TYPES[type(packed)].from_packed(packed, bias, batch_invariant=batch_invariant)
