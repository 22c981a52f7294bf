"""What the decoder needs to know of a model, and how a Hugging Face config.json says it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from decodeops.models.rotary import Rotary
from decodeops.reference.attention import MAX_HEAD_SIZE
from decodeops.reference.moe import MAX_CHOICES, MAX_EXPERTS

Settings = Mapping[str, Any]

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_DEFAULTS: dict[Any, Settings] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    **{family: {"sliding_window": 4096} for family in ("qwen2", "qwen3", "qwen3_moe")},
}
_ROPE_SETTINGS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    # transformers reads neither of the last two.
    "yarn": {"factor", "beta_slow", "beta_fast", "attention_factor", "truncate", "attn_factor", "finetuned"},
}
_SHARED_ROPE_SETTINGS = {"rope_type", "type", "rope_theta", "original_max_position_embeddings"}
# transformers acts on these in any model's config.
_REFUSED_SETTINGS = {
    "per_layer_config": "all layers must have the same settings",
    "kv_sharing_modes": "each layer must have its own KV cache",
    "num_kv_shared_layers": "each layer must have its own KV cache",
    "text_config": "the settings must be at the top level",
    "configuration_files": "the settings must be in config.json",
    "is_encoder_decoder": "the model must be a decoder",
}
_SIZE_MULTIPLE = 8  # The ops read rows in 16-byte pieces
_LARGEST_COUNT = 2**31 - 1
_MOST_LAYERS = 2**16  # Far above any model. It keeps a mistyped count from filling the memory
_LEAST_NUMBER, _LARGEST_NUMBER = 2.0**-126, 2.0**127


class UnsupportedModel(ValueError):
    """The model may be sound, but the decoder would not compute what it defines."""


class Mixture(NamedTuple):
    """The experts that take the place of a block's MLP."""

    experts: int
    top_k: int
    intermediate_size: int  # Of one expert
    renormalize: bool = False
    dense_blocks: tuple[int, ...] = ()  # Which keep a plain MLP


class Window(NamedTuple):
    """Sliding-window attention."""

    size: int  # The positions that a token sees, its own included
    full_blocks: tuple[int, ...] = ()  # Which see all positions


class LengthLimit(NamedTuple):
    """A setting that trims transformers' cache but not its mask, so longer contexts have no one result."""

    setting: str
    size: int


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int = 32768
    norm_eps: float = 1e-6
    rotary: Rotary = field(default_factory=Rotary)
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_embeddings: bool = False
    end_tokens: tuple[int, ...] = ()
    quantization: Settings | None = None  # A quantised checkpoint's `quantization_config`
    mixture: Mixture | None = None
    window: Window | None = None
    length_limit: LengthLimit | None = None

    def mixture_of(self, block: int) -> Mixture | None:
        return self.mixture if self.mixture and block not in self.mixture.dense_blocks else None

    def window_of(self, block: int) -> int | None:
        return self.window.size if self.window and block not in self.window.full_blocks else None

    @classmethod
    def from_json(cls, settings: Settings) -> "ModelConfig":
        """From the contents of config.json. `UnsupportedModel` names a setting that stands in the way."""
        family = settings.get("model_type")
        _require("model_type", family, *_ARCHITECTURES)
        _refuse_variants(settings, _ARCHITECTURES[str(family)])
        settings = {**_DEFAULTS.get(family, {}), **settings}

        hidden_size, heads = _size(settings, "hidden_size"), _count(settings, "num_attention_heads")
        kv_heads = _count(settings, "num_key_value_heads", heads)
        if heads % kv_heads:
            raise ValueError(f"config: num_key_value_heads must divide the {heads} heads, got {kv_heads}")
        head_size = _size(settings, "head_dim", 128 if family == "qwen3" else hidden_size // heads)
        _require_at_most("head_dim", head_size, MAX_HEAD_SIZE)

        max_positions = _count(settings, "max_position_embeddings", 32768)
        rotary = _read_rotary(settings, max_positions)
        if rotary.scaling == "yarn":  # Qwen's instructions turn it on without raising the limit
            max_positions = max(max_positions, int(rotary.factor * rotary.original_positions))
        attention_bias = family not in ("mistral", "qwen2") and _flag(settings, "attention_bias")
        layers = _count(settings, "num_hidden_layers")
        _require_at_most("num_hidden_layers", layers, _MOST_LAYERS)
        window = _read_window(settings, str(family), layers)
        quantization = _section(settings, "quantization_config") or _section(settings, "compression_config")
        return cls(
            vocab_size=_count(settings, "vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=_size(settings, "intermediate_size"),
            layers=layers,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            max_positions=max_positions,
            norm_eps=_number(settings, "rms_norm_eps", 1e-6),
            rotary=rotary,
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=family == "llama" and _flag(settings, "mlp_bias"),
            qk_norm=family in ("qwen3", "qwen3_moe"),
            tied_embeddings=_flag(settings, "tie_word_embeddings"),
            end_tokens=read_end_tokens(settings),
            quantization=quantization or None,
            mixture=_read_mixture(settings, layers) if family == "qwen3_moe" else None,
            window=None if family == "llama" else window,
            length_limit=_read_length_limit(settings, str(family), window),
        )


def read_end_tokens(settings: Settings) -> tuple[int, ...]:
    stated = settings.get("eos_token_id")
    tokens = [] if stated is None else stated if isinstance(stated, list) else [stated]
    if not all(isinstance(token, int) for token in tokens):
        raise ValueError(f"config: eos_token_id must be an integer or a list of them, got {stated!r}")
    return tuple(tokens)


def _refuse_variants(settings: Settings, architecture: str) -> None:
    _require("architectures", settings.get("architectures") or [architecture], [architecture])
    _require("hidden_act", settings.get("hidden_act", "silu"), "silu", "swish")
    _require("partial_rotary_factor", settings.get("partial_rotary_factor") or 1, 1)
    _require("rope_interleaved", settings.get("rope_interleaved", False), False)
    if "AutoModelForCausalLM" in _section(settings, "auto_map"):
        raise UnsupportedModel("auto_map is not supported: the model is defined by code of its own")
    _require("is_causal", settings.get("is_causal", True), True)
    for key, rule in _REFUSED_SETTINGS.items():
        if settings.get(key):
            raise UnsupportedModel(f"{key} is not supported: {rule}")


def _read_window(settings: Settings, family: str, layers: int) -> Window | None:
    is_allowed = not family.startswith("qwen") or _flag(settings, "use_sliding_window")
    is_on = is_allowed and settings.get("sliding_window") is not None
    kinds = ("full_attention", "sliding_attention") if is_on else ("full_attention",)
    layer_types = _list(settings, "layer_types")
    for layer_type in layer_types:
        _require("layer_types", layer_type, *kinds)
    if not is_on:
        return None

    full_blocks: Sequence[int] = ()
    if layer_types and family != "qwen3_moe":  # Whose mask goes by the window alone
        if len(layer_types) != layers:
            raise ValueError(f"config: layer_types must list the {layers} layers, got {len(layer_types)}")
        full_blocks = [block for block, kind in enumerate(layer_types) if kind == "full_attention"]
    elif family in ("qwen2", "qwen3"):
        if type(first := settings.get("max_window_layers", 28)) is not int:
            raise ValueError(f"config: max_window_layers must be an integer, got {first!r}")
        full_blocks = range(min(first, layers))
    if len(full_blocks) == layers:
        return None
    return Window(_count(settings, "sliding_window"), tuple(full_blocks))


def _read_length_limit(settings: Settings, family: str, window: Window | None) -> LengthLimit | None:
    limits = [LengthLimit("sliding_window", window.size)] if window and family == "llama" else []
    key = "attention_chunk_size"
    if settings.get(key) is not None and not settings.get("layer_types"):
        limits.append(LengthLimit(key, _count(settings, key)))
    return min(limits, key=lambda limit: limit.size, default=None)


def _read_mixture(settings: Settings, layers: int) -> Mixture | None:
    key = "num_local_experts" if "num_local_experts" in settings else "num_experts"  # transformers 5 has both
    if settings.get(key) == 0:
        return None
    experts, top_k = _count(settings, key), _count(settings, "num_experts_per_tok")
    if top_k > experts:
        raise ValueError(f"config: num_experts_per_tok must be at most the {experts} experts, got {top_k}")
    _require_at_most(key, experts, MAX_EXPERTS)
    _require_at_most("num_experts_per_tok", top_k, MAX_CHOICES)
    listed, step = _list(settings, "mlp_only_layers"), _count(settings, "decoder_sparse_step", 1)
    if not all(isinstance(block, int) for block in listed):
        raise ValueError(f"config: mlp_only_layers must be a list of integers, got {listed!r}")
    dense_blocks = tuple(block for block in range(layers) if block in listed or (block + 1) % step)
    inner = _size(settings, "moe_intermediate_size")
    return Mixture(experts, top_k, inner, _flag(settings, "norm_topk_prob"), dense_blocks)


def _read_rotary(settings: Settings, max_positions: int) -> Rotary:
    # transformers 5 writes rope_parameters, and older releases rope_scaling beside rope_theta.
    rope = dict(_section(settings, "rope_scaling") or _section(settings, "rope_parameters"))
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    _require("rope_type", scaling, *_ROPE_SETTINGS)
    _require("partial_rotary_factor", rope.pop("partial_rotary_factor", None) or 1, 1)
    for key in sorted(rope.keys() - _SHARED_ROPE_SETTINGS - _ROPE_SETTINGS[scaling]):
        raise UnsupportedModel(f"rope_type={scaling!r} with {key}={rope[key]!r} is not supported")

    theta = _number(rope, "rope_theta", _number(settings, "rope_theta", 10000))
    if _number(_section(settings, "rope_parameters"), "rope_theta", theta) != theta:
        raise ValueError(
            "config: rope_scaling hides the rope_theta of rope_parameters: move its settings into the latter"
        )
    if scaling == "default":
        return Rotary(theta)
    factor = _number(rope, "factor")
    if scaling == "linear":
        return Rotary(theta, "linear", factor)
    key = "original_max_position_embeddings"  # transformers prefers one at the top level
    original = _count(settings, key, _count(rope, key, max_positions))
    if scaling == "llama3":
        turns = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
        if turns[0] > turns[1]:
            raise ValueError(f"config: low_freq_factor must be at most high_freq_factor, got {turns}")
        return Rotary(theta, "llama3", factor, original, turns)
    if theta <= 1:  # It is the base of a logarithm
        raise ValueError(f"config: rope_theta must be above 1 with rope_type='yarn', got {theta!r}")
    turns = _number(rope, "beta_slow", 1), _number(rope, "beta_fast", 32)
    amplitude = _number(rope, "attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    truncate = "truncate" not in rope or _flag(rope, "truncate")
    return Rotary(theta, "yarn", factor, original, turns, amplitude, truncate)


def _require(key: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise UnsupportedModel(f"{key}={value!r} is not supported: it must be {choices}")


def _require_at_most(key: str, value: int, limit: int) -> None:
    if value > limit:
        raise UnsupportedModel(f"{key}={value} is not supported: the limit is {limit}")


def _list(settings: Settings, key: str) -> list[Any]:
    items = [] if settings.get(key) is None else settings[key]
    if not isinstance(items, list):
        raise ValueError(f"config: {key} must be a list, got {items!r}")
    return items


def _section(settings: Settings, key: str) -> Settings:
    section = settings.get(key) or {}
    if not isinstance(section, Mapping):
        raise ValueError(f"config: {key} must be an object, got {section!r}")
    return section


def _flag(settings: Settings, key: str) -> bool:
    if (value := settings.get(key)) not in (None, False, True):
        raise ValueError(f"config: {key} must be true or false, got {value!r}")
    return bool(value)


def _number(settings: Settings, key: str, default: float | None = None) -> float:
    value = default if settings.get(key) is None else settings[key]
    if not isinstance(value, (int, float)) or not _LEAST_NUMBER <= value <= _LARGEST_NUMBER:
        raise ValueError(f"config: {key} must be a positive number that fp32 can hold, got {value!r}")
    return float(value)


def _count(settings: Settings, key: str, default: int | None = None) -> int:
    value = default if settings.get(key) is None else settings[key]
    if type(value) is not int or value <= 0:
        raise ValueError(f"config: {key} must be a positive integer, got {value!r}")
    _require_at_most(key, value, _LARGEST_COUNT)
    return value


def _size(settings: Settings, key: str, default: int | None = None) -> int:
    size = _count(settings, key, default)
    if size % _SIZE_MULTIPLE:
        raise UnsupportedModel(f"{key}={size} is not supported: it must be a multiple of {_SIZE_MULTIPLE}")
    return size
