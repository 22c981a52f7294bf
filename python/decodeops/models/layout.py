"""The tensors that a config calls for, by their Hugging Face names, and whether a checkpoint has them."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from decodeops._dtypes import FLOATS
from decodeops.formats import fp8, read_scheme
from decodeops.formats.checkpoints import WEIGHT_NAMES
from decodeops.formats.schemes import Scheme, describes_fp8
from decodeops.formats.spare import is_spare
from decodeops.models.config import ModelConfig, Settings, UnsupportedModel
from decodeops.reference.codes import NVFP4_BLOCK

Tensors = Mapping[str, Tensor]
Shapes = dict[str, tuple[int, ...]]
_Layer = tuple[str, int, int, bool]  # Its name, outputs and inputs, and whether it has a bias

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head"
_BLOCKS = "model.layers."
ROUTER, _EXPERTS = "mlp.gate", "mlp.experts"
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# A 4-bit layer may have these beside what its scheme needs. Its reader judges their values.
_OPTIONAL = ("g_idx", "qzeros", "weight_g_idx", "weight_shape", "weight_zero_point", "x_perm", "zeros")


def block_prefix(index: int) -> str:
    return f"{_BLOCKS}{index}."


def expert_name(expert: int, projection: str) -> str:
    return f"{_EXPERTS}.{expert}.{projection}"


def unstack_experts(tensors: Tensors) -> Tensors:
    """Checkpoints name each expert's matrices, but transformers holds them in stacks. This gives views."""
    unstacked = dict(tensors)
    for name, stack in tensors.items():
        prefix, is_expert, kind = name.partition(f"{_EXPERTS}.")
        if not is_expert or kind not in _STACKS:
            continue
        if stack.dim() != 3:
            raise ValueError(f"{name} must be [experts, outputs, inputs], got {list(stack.shape)}")
        for expert, matrix in enumerate(unstacked.pop(name)):
            for projection, part in zip(_STACKS[kind], matrix.tensor_split(len(_STACKS[kind])), strict=True):
                key = f"{prefix}{expert_name(expert, projection)}.weight"
                if not unstacked.setdefault(key, part).is_set_to(part) and not unstacked[key].equal(part):
                    raise ValueError(f"the weights hold {key}, and other values for it in {name}")
    return unstacked


def with_tied_embedding(config: ModelConfig, tensors: Tensors) -> dict[str, Tensor]:
    """A file holds a tied matrix once, and some producers give it the head's name."""
    head = None if is_packed(tensors, HEAD) else tensors.get(f"{HEAD}.weight")
    return {EMBEDDING: head, **tensors} if config.tied_embeddings and head is not None else dict(tensors)


def _mlp_layers(config: ModelConfig, index: int) -> list[_Layer]:
    def gated(name: Callable[[str], str], inner: int) -> list[_Layer]:
        sizes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        return [(name(projection), *size, config.mlp_bias) for projection, size in sizes.items()]

    hidden, mixture = config.hidden_size, config.mixture_of(index)
    if mixture is None:
        return gated("mlp.{}".format, config.intermediate_size)
    layers = [(ROUTER, mixture.experts, hidden, False)]
    for expert in range(mixture.experts):
        layers += gated(partial(expert_name, expert), mixture.intermediate_size)
    return layers


def block_shapes(config: ModelConfig, prefix: str = "", index: int = 0) -> Shapes:
    """The tensors of the block at `index`, as an unquantised checkpoint holds them."""
    hidden = config.hidden_size
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    shapes: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for layer, outputs, inputs, has_bias in [
        ("self_attn.q_proj", queries, hidden, config.qkv_bias),
        ("self_attn.k_proj", keys, hidden, config.qkv_bias),
        ("self_attn.v_proj", keys, hidden, config.qkv_bias),
        ("self_attn.o_proj", hidden, queries, config.output_bias),
        *_mlp_layers(config, index),
    ]:
        shapes[f"{layer}.weight"] = (outputs, inputs)
        if has_bias:
            shapes[f"{layer}.bias"] = (outputs,)
    if config.qk_norm:
        shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (config.head_size,)
    return {prefix + name: shape for name, shape in shapes.items()}


def is_packed(tensors: Tensors, layer: str) -> bool:
    if (weight := tensors.get(f"{layer}.weight")) is not None:
        return weight.dtype not in FLOATS
    return any(f"{layer}.{name}" in tensors for name in (*WEIGHT_NAMES, "scales", "weight_scale"))


def check_model(config: ModelConfig, tensors: Tensors) -> None:
    """`check_tensors` for a whole model. Of its matrices, only a head that is said to be tied is read."""
    blocks = {name.split(".")[2] for name in tensors if name.startswith(_BLOCKS)}
    if blocks and len(blocks) != config.layers:
        raise ValueError(
            f"the config has num_hidden_layers={config.layers}, but the weights hold {len(blocks)} layers"
        )
    shapes: Shapes = {EMBEDDING: (config.vocab_size, config.hidden_size), FINAL_NORM: (config.hidden_size,)}
    for index in range(config.layers):
        shapes |= block_shapes(config, block_prefix(index), index)
    if not config.tied_embeddings or any(f"{HEAD}.{name}" in tensors for name in WEIGHT_NAMES):
        shapes[f"{HEAD}.weight"] = shapes[EMBEDDING]
    check_tensors(shapes, unstack_experts(tensors), config.quantization)
    for name in shapes:
        if name.endswith("norm.weight") and not tensors[name].any():
            raise ValueError(f"{name} is all zeros, as after a download that did not finish")

    head = None if is_packed(tensors, HEAD) else tensors.get(f"{HEAD}.weight")
    if config.tied_embeddings and head is not None and not head.equal(tensors[EMBEDDING]):
        raise ValueError("the config has tie_word_embeddings, but the head differs from the embedding")


def check_tensors(shapes: Shapes, tensors: Tensors, quantization: Settings | None) -> None:
    """Raises ValueError if a tensor is missing or misshapen, or would go unused.

    It reads no matrix, so tensors that are mapped from a file stay on the disk.
    """
    used = set()
    for name, shape in shapes.items():
        layer = name.removesuffix(".weight")
        if len(shape) == 2 and name != EMBEDDING and is_packed(tensors, layer):
            used |= _check_packed(tensors, layer, shape, quantization)
            continue
        used.add(name)
        _check_shape(tensors, name, shape)
        if tensors[name].dtype not in FLOATS:
            raise ValueError(f"{name} must be float16, bfloat16 or float32, got {tensors[name].dtype}")

    for name, tensor in tensors.items():
        if name not in used and not is_spare(name, tensor):
            raise ValueError(f"the weights hold {name}, for which the config has no place")


def read_layer_scheme(quantization: Settings, layer: str) -> Scheme:
    scheme = read_scheme(quantization, layer)
    if scheme.needs_group_index and _EXPERTS in layer:
        raise UnsupportedModel("activation order (desc_act or actorder) is not supported for experts")
    return scheme


def _check_packed(
    tensors: Tensors, layer: str, shape: tuple[int, ...], quantization: Settings | None
) -> set[str]:
    """Returns the names that the layer's reader accounts for."""
    if f"{layer}.codes" not in tensors and describes_fp8(quantization, layer):
        _check_shape(tensors, f"{layer}.weight", shape)
        if (dtype := tensors[f"{layer}.weight"].dtype) != fp8.DTYPE:
            raise ValueError(f"{layer}.weight must be {fp8.DTYPE} by the config, got {dtype}")
        scales = fp8.find_scales(tensors, f"{layer}.")
        return {f"{layer}.{name}" for name in ("weight", scales, "weight_zero_point")}
    if f"{layer}.codes" in tensors and tensors[f"{layer}.codes"].dtype == fp8.DTYPE:
        shapes = {"codes": shape, "scales": None}
    elif f"{layer}.codes" in tensors:
        shapes = _state_dict_shapes(f"{layer}.alpha" in tensors, *shape)
    elif quantization is None:
        raise ValueError(f"{layer} is quantised, but the config has no quantization_config")
    else:
        shapes = _packed_shapes(read_layer_scheme(quantization, layer), *shape)
    for name, stored_shape in shapes.items():
        _check_shape(tensors, f"{layer}.{name}", stored_shape)
    return {f"{layer}.{name}" for name in (*shapes, *_OPTIONAL)}


def _state_dict_shapes(is_nvfp4: bool, n: int, k: int) -> dict[str, tuple[int, ...] | None]:
    """The tensors of an `Fp4Linear`, or of an `Int4Linear`, whose group size is one of them."""
    if is_nvfp4:
        return {"codes": (n, k // 2), "scales": (n, k // NVFP4_BLOCK), "alpha": (n,)}
    return {"codes": (n, k // 8), "scales": None, "_extra_state": ()}


def _packed_shapes(scheme: Scheme, n: int, k: int) -> dict[str, tuple[int, ...] | None]:
    """The tensors of a 4-bit layer. A global scale has no shape here, as producers differ in it."""
    groups, words = math.ceil(k / (scheme.group_size or k)), math.ceil(n / 8)
    shapes: dict[str, tuple[int, ...] | None]
    match scheme.layout:
        case "gptq" | "gptq_v2":
            shapes = {"qweight": (k // 8, n), "scales": (groups, n)}
            shapes |= {"qzeros": (groups, words)} if scheme.needs_zeros else {}
        case "awq":
            shapes = {"qweight": (k, n // 8), "scales": (groups, n), "qzeros": (groups, words)}
        case "pack-quantized":
            shapes = {"weight_packed": (n, k // 8), "weight_scale": (n, groups)}
            shapes |= {"weight_zero_point": (words, groups)} if scheme.needs_zeros else {}
        case "nvfp4-pack-quantized":
            shapes = {"weight_packed": (n, k // 2), "weight_scale": (n, groups), "weight_global_scale": None}
        case "mxfp4":
            shapes = {"weight_packed": (n, k // 2), "weight_scale": (n, groups)}
        case "modelopt":
            shapes = {"weight": (n, k // 2), "weight_scale": (n, groups), "weight_scale_2": None}
    if scheme.needs_group_index:
        shapes["weight_g_idx" if scheme.layout == "pack-quantized" else "g_idx"] = (k,)
    return shapes


def _check_shape(tensors: Tensors, name: str, shape: tuple[int, ...] | None) -> None:
    if name not in tensors:
        alike = next((f"; they have {other}" for other in tensors if other.endswith(f".{name}")), "")
        raise ValueError(f"the weights lack {name}, which the config calls for{alike}")
    if shape is not None and tensors[name].shape != shape:
        raise ValueError(f"{name} must be {list(shape)} by the config, got {list(tensors[name].shape)}")
