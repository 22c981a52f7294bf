"""Reads from a checkpoint's `quantization_config` how one layer is stored."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from decodeops.formats._checks import K_MULTIPLE
from decodeops.reference.codes import MXFP4_BLOCK, NVFP4_BLOCK, SCALE_BLOCK, Quantization

Config = Mapping[str, Any]


class UnsupportedScheme(ValueError):
    """The checkpoint may be sound, but the GEMVs cannot run it. An engine can fall back on its own kernel."""


class Scheme(NamedTuple):
    layout: Literal["gptq", "gptq_v2", "awq", "pack-quantized", "nvfp4-pack-quantized", "modelopt", "mxfp4"]
    group_size: int | None  # None for one group per row
    needs_zeros: bool = False  # Whether the layer must have a tensor of zero points
    needs_group_index: bool = False  # Likewise for the g_idx of activation order


_MXFP4 = Scheme("mxfp4", MXFP4_BLOCK)
_FP4_SCHEMES = {
    "nvfp4-pack-quantized": Scheme("nvfp4-pack-quantized", NVFP4_BLOCK),
    "mxfp4-pack-quantized": _MXFP4,
}


def read_scheme(config: Config, layer: str = "") -> Scheme:
    """How a quantised layer is stored, or `UnsupportedScheme` with the name of what stands in the way.

    Args:
        config: config.json's `quantization_config`, or all of quantize_config.json, quant_config.json or
            hf_quant_config.json.
        layer: The layer's full name, for a config that treats layers differently.
    """
    if not isinstance(config, Mapping):
        raise ValueError(f"config must be a dict, as from `to_dict()`, got {type(config).__name__}")
    try:
        return _read(config, layer)
    except (AttributeError, KeyError, TypeError, re.error) as error:  # A section is not of its usual form
        raise ValueError(f"the quantisation config is malformed: {error!r}") from error


def refuse_unsupported(config: Config | None, layer: str = "") -> None:
    """Raises `UnsupportedScheme` if the config alone shows one, whether or not the layer is quantised."""
    try:
        if not describes_fp8(config, layer):
            read_scheme(config or {}, layer)
    except UnsupportedScheme:
        raise
    except ValueError:
        pass  # A config that lists its layers may leave this one out. Each is judged again as it is read


def describes_fp8(config: Config | None, layer: str = "") -> bool:
    """Whether the config has the layer in FP8. Raises `UnsupportedScheme` for a kind that cannot run."""
    try:
        method = _method(config or {})
        if config and method == "compressed-tensors":
            group = _config_group(config, layer) if config.get("config_groups") else {}
            weights = group.get("weights") or {"type": "float", "num_bits": 8}
            layout = _plain(group.get("format") or config.get("format"))
            is_fp8 = (_plain(weights.get("type")), weights.get("num_bits")) == ("float", 8)
            if not is_fp8 or layout not in ("float-quantized", "naive-quantized"):
                return False
            _refuse_compressed_extras(config)
            _require(method, "weights.strategy", weights.get("strategy"), None, "tensor", "channel", "block")
            block = weights.get("block_structure")
        elif config and method == "modelopt":
            algorithm = _plain(_modelopt_settings(config, layer).get("quant_algo"))
            return algorithm in ("fp8", "fp8_per_channel_per_token", "fp8_pb_wo")
        elif config and method in ("fp8", "fbgemm_fp8"):
            block = config.get("weight_block_size")
        else:
            return False
        _require("FP8", "weight_block_size", block and list(block), None, [SCALE_BLOCK] * 2)
    except (AttributeError, KeyError, TypeError, re.error):  # `read_scheme` says what is malformed
        return False
    return True


def read_fp8_activations(config: Config, layer: str) -> Quantization | None:
    """How an FP8 checkpoint quantises a layer's input, as `quantize_x`. None unless it is known to."""
    if config.get("quant_method") == "fp8":
        scheme = config.get("activation_scheme")
        if scheme != "dynamic":
            return "tensor" if scheme == "static" else None
        if not config.get("weight_block_size"):
            return "row"
        return "group_e8m0" if config.get("scale_fmt") == "ue8m0" else "group"
    try:
        if _method(config) == "modelopt":
            algorithm = _plain(_modelopt_settings(config, layer).get("quant_algo"))
            if algorithm == "fp8":
                return "tensor"
            return "row" if algorithm == "fp8_per_channel_per_token" else None
        inputs = _config_group(config, layer).get("input_activations") or {}
    except ValueError:
        return None
    if (inputs.get("num_bits"), _plain(inputs.get("type"))) != (8, "float"):
        return None
    schemes: dict[tuple[Any, ...], Quantization] = {
        ("tensor", False, None): "tensor",
        ("token", True, None): "row",
        ("group", True, SCALE_BLOCK): "group",
    }
    return schemes.get(
        (_plain(inputs.get("strategy")), inputs.get("dynamic", False), inputs.get("group_size"))
    )


def _method(config: Config) -> Any:
    method = config.get("quant_method") or (config.get("producer") or {}).get("name")
    if _plain(method) == "moe_wna16":  # vLLM's name for GPTQ or AWQ experts
        method = "awq" if "zero_point" in config else "gptq"
    if method is None:  # AutoGPTQ's early files name none, nor does AutoAWQ's own
        return "gptq" if "desc_act" in config else "awq" if "w_bit" in config else None
    return _ENGINES_NAMES.get(_plain(method), _plain(method)) if isinstance(method, str) else method


def _read(config: Config, layer: str) -> Scheme:
    method = _method(config)
    if method is None:
        raise ValueError(
            f"config must be a quantization_config with a quant_method, got the keys {list(config)}"
        )
    _require("quantisation", "quant_method", method, *_READERS)
    if "w_bit" in config and "bits" not in config:  # AutoAWQ's own file has its own names
        config = {**config, "bits": config["w_bit"], "group_size": config.get("q_group_size")}
    return _READERS[method](config, layer)


def _plain(value: Any) -> Any:
    """Producers' own config objects hold enums where their files hold strings, in either case."""
    value = getattr(value, "value", value)
    return value.lower() if isinstance(value, str) else value


def _require(producer: str, key: str, value: Any, *supported: Any) -> None:
    if _plain(value) not in supported:
        choices = " or ".join(map(repr, supported))
        got = getattr(value, "value", value)
        raise UnsupportedScheme(f"{producer} with {key}={got!r} is not supported: it must be {choices}")


def _forbid(producer: str, config: Config, *keys: str) -> None:
    for key in keys:
        if config.get(key):
            raise UnsupportedScheme(f"{producer} with {key}={config[key]!r} is not supported")


def _int4_group_size(producer: str, size: Any) -> int | None:
    if size == -1:
        return None
    if not isinstance(size, int) or size <= 0 or size % K_MULTIPLE:
        raise UnsupportedScheme(
            f"{producer} with group_size={size!r} is not supported: "
            f"it must be -1 or a multiple of {K_MULTIPLE}"
        )
    return size


def _gptqmodel_settings(producer: str, config: Config, layer: str) -> Config:
    """Applies GPTQModel's overrides, of which the first to match wins, and checks its additions."""
    overrides = config.get("dynamic") or {}
    if overrides and not layer:
        raise ValueError("layer must be given, as the config has dynamic overrides, got no name")
    matches = (value for key, value in overrides.items() if re.match(re.sub("^[+-]:", "", key), layer))
    settings = {**config, **next(matches, {})}
    _require(producer, "bits", settings.get("bits"), 4)
    _require(producer, "pack_dtype", settings.get("pack_dtype", "int32"), "int32")
    _forbid(producer, settings, "rotation", "adapter", "activation", "is_marlin_format")
    return settings


def _read_gptq(config: Config, layer: str) -> Scheme:
    config = _gptqmodel_settings("GPTQ", config, layer)
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    _require("GPTQ", "checkpoint_format", layout, "gptq", "gptq_v2")
    group_size = _int4_group_size("GPTQ", config.get("group_size", -1))
    is_reordered = bool(config.get("desc_act")) and group_size is not None and not config.get("static_groups")
    _require("GPTQ", "sym", config.get("sym"), True, False, None)
    # A symmetric layer's zero point is 8. Marlin never reads the stored ones, so wrong ones get published.
    return Scheme(_plain(layout), group_size, not config.get("sym"), is_reordered)


def _read_awq(config: Config, layer: str) -> Scheme:
    config = _gptqmodel_settings("AWQ", config, layer)
    _require("AWQ", "version", config.get("version") or config.get("format") or "gemm", "gemm")
    if _plain(config.get("backend")) == "llm-awq":
        raise UnsupportedScheme("AWQ with backend='llm-awq' is not supported")
    return Scheme("awq", _int4_group_size("AWQ", config.get("group_size")), needs_zeros=True)


def _read_auto_round(config: Config, layer: str) -> Scheme:
    """It stores GPTQ's or AWQ's tensors. A layer's own settings go by its name, or else by a pattern."""
    name, overrides = "auto-round", config.get("extra_config") or {}
    if overrides and not layer:
        raise ValueError("layer must be given, as the config has an extra_config, got no name")
    patterns = (key for key in overrides if re.search(r"[*+?^$()[\]{}|\\]", key) and re.search(key, layer))
    settings = {
        "sym": True,
        **config,
        **overrides.get(layer if layer in overrides else next(patterns, ""), {}),
    }
    _require(name, "data_type", settings.get("data_type", "int"), "int", "int_sym", "int_asym")
    _require(name, "act_bits", settings.get("act_bits") or 16, 16, 32)
    _forbid(name, settings, "rotation_config", "hadamard_config", "transform_config")
    packing = settings.get("packing_format") or settings.get("backend") or "auto_round:auto_gptq"
    shared = {key: settings.get(key) for key in ("bits", "group_size", "sym")}
    if "awq" in packing:
        return _read_awq(shared, layer)
    if not settings["sym"]:  # Its other packings differ in what they subtract from a zero point
        _require(f"asymmetric {name}", "packing_format", packing, "auto_round:auto_gptq")
    return _read_gptq(shared, layer)


def _refuse_compressed_extras(config: Config) -> None:
    name = "compressed-tensors"
    if config.get("transform_config"):
        raise UnsupportedScheme(f"{name} with a transform_config is not supported")
    _require(
        name, "sparsity_config.format", (config.get("sparsity_config") or {}).get("format", "dense"), "dense"
    )


def _read_compressed_tensors(config: Config, layer: str) -> Scheme:
    name = "compressed-tensors"
    _refuse_compressed_extras(config)
    group = _config_group(config, layer)
    layout = group.get("format") or config.get("format")
    _require(name, "format", layout, "pack-quantized", *_FP4_SCHEMES)
    weights, fp4 = group.get("weights") or {}, _FP4_SCHEMES.get(_plain(layout))
    _require(name, "weights.num_bits", weights.get("num_bits"), 4)
    _require(name, "weights.type", weights.get("type", "int"), "float" if fp4 else "int")
    _forbid(name, group, "output_activations")

    if fp4:  # Its activations may be FP4 too. Leaving them in 16 bits is only more accurate
        _require(name, "weights.group_size", weights.get("group_size"), fp4.group_size)
        _require(name, "weights.symmetric", weights.get("symmetric", True), True)
        return fp4
    _forbid(name, group, "input_activations")
    _require(name, "weights.symmetric", weights.get("symmetric", True), True, False)
    _require(name, "weights.strategy", weights.get("strategy"), "group", "channel")
    group_size = _int4_group_size(name, weights.get("group_size") or -1)
    is_reordered = _plain(weights.get("actorder")) in (True, "group", "dynamic")
    return Scheme("pack-quantized", group_size, not weights.get("symmetric", True), is_reordered)


def _config_group(config: Config, layer: str) -> Config:
    """The group that targets a layer: by its exact name, else by a pattern, else as a Linear."""
    groups = list((config.get("config_groups") or {}).values())
    if len(groups) == 1:
        return groups[0]
    by_target = {target: group for group in groups for target in group["targets"]}
    patterns = sorted(key for key in by_target if key.startswith("re:") and re.match(key[3:], layer))
    target = next((key for key in (layer, *patterns, "Linear") if key in by_target), None)
    if not layer or target is None:
        raise ValueError(f"layer must be a name that one of config_groups targets, got {layer!r}")
    return by_target[target]


def _modelopt_settings(config: Config, layer: str) -> Config:
    settings = config.get("quantization", config)
    if _plain(settings.get("quant_algo")) == "mixed_precision":
        if layer not in settings.get("quantized_layers", {}):
            raise ValueError(f"layer must be one of the config's quantized_layers, got {layer!r}")
        settings = settings["quantized_layers"][layer]
    return settings


def _read_modelopt(config: Config, layer: str) -> Scheme:
    settings = _modelopt_settings(config, layer)
    _require("ModelOpt", "quant_algo", settings.get("quant_algo"), "nvfp4", "w4a16_nvfp4")
    _require("ModelOpt", "group_size", settings.get("group_size", NVFP4_BLOCK), NVFP4_BLOCK)
    return Scheme("modelopt", NVFP4_BLOCK)


_READERS: dict[str, Callable[[Config, str], Scheme]] = {
    "gptq": _read_gptq,
    "awq": _read_awq,
    "auto-round": _read_auto_round,
    "compressed-tensors": _read_compressed_tensors,
    "modelopt": _read_modelopt,
    "mxfp4": lambda config, layer: _MXFP4,  # gpt-oss's, which has no settings
}
_ENGINES_NAMES = {
    "auto_gptq": "gptq",
    "gptq_marlin": "gptq",
    "auto_awq": "awq",
    "awq_marlin": "awq",
    "compressed_tensors": "compressed-tensors",
    "gpt_oss_mxfp4": "mxfp4",
    "inc": "auto-round",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}
METHODS = (*_READERS, *_ENGINES_NAMES, "moe_wna16", "fp8", "fbgemm_fp8")  # Each `quant_method` that is read
