"""`DecodeopsConfig`, and which checkpoints `from_pretrained` hands to our quantizer."""

import copy
from collections.abc import Collection
from typing import Any

from transformers.quantizers import auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from decodeops.formats.schemes import METHODS, Config, UnsupportedScheme, refuse_unsupported
from decodeops.linear.recipe import Recipe

METHOD = "decodeops"
_STOCK_METHODS = {*auto.AUTO_QUANTIZATION_CONFIG_MAPPING}


class DecodeopsConfig(QuantizationConfigMixin):
    """`from_pretrained`'s `quantization_config`, to quantise a float checkpoint as it loads.

    A quantised checkpoint needs one only for `batch_invariant`, or if its config.json does not describe it.

    Args:
        weights: "int4", "nvfp4" or "fp8". By default as they are stored, or "int4" if they are floats.
        group_size: Of INT4, or None for whole rows. It is lowered to a divisor of 128 and of every K.
        symmetric: Whether INT4 has no zero points. By default it has them, except in a model with experts.
        search: Whether INT4 also tries clipped ranges, as `formats.quantize_int4` does.
        skip: Names of linear layers or modules of experts to leave, with shell wildcards.
        batch_invariant: For the new layers.
    """

    def __init__(
        self,
        weights: str | None = None,
        *,
        group_size: int | None = 128,
        symmetric: bool | None = None,
        search: bool = False,
        skip: Collection[str] = (),
        batch_invariant: bool = False,
    ) -> None:
        self.quant_method: Any = METHOD
        self.weights, self.group_size, self.symmetric, self.search = weights, group_size, symmetric, search
        self.skip, self.batch_invariant = [skip] if isinstance(skip, str) else list(skip), batch_invariant
        self.stored: Config | None = None  # The checkpoint's own config
        self.recipe()

    def recipe(self) -> Recipe:
        return Recipe(self.weights or "int4", self.group_size, self.symmetric, self.search, tuple(self.skip))

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        settings = {key: value for key, value in config_dict.items() if key not in ("quant_method", "stored")}
        return super().from_dict(settings, return_unused_kwargs, **kwargs)


def claim_checkpoints() -> None:
    """Registers the methods that transformers lacks. It has no interface for taking over one that it has."""
    for method in {METHOD, *METHODS} - _STOCK_METHODS:
        auto.register_quantization_config(method)(DecodeopsConfig)
    stock = auto.AutoHfQuantizer.merge_quantization_configs

    def merge(stored: Any, given: Any) -> Any:
        given = DecodeopsConfig.from_dict(given) if _is_our_dict(given) else given
        is_asked = isinstance(given, DecodeopsConfig)
        if isinstance(stored, DecodeopsConfig) or _is_our_dict(stored):  # The config of a model of ours
            return given if is_asked else DecodeopsConfig()
        settings = stored if isinstance(stored, dict) else stored.to_dict()
        has_stock = settings.get("quant_method") in {None, *_STOCK_METHODS}
        if has_stock and not is_asked and (given is not None or _obstacle(settings)):
            return stock(stored, given)
        if error := _obstacle(settings):
            raise error
        config = copy.copy(given) if is_asked else DecodeopsConfig()
        config.stored = settings
        return config

    auto.AutoHfQuantizer.merge_quantization_configs = staticmethod(merge)  # type: ignore[assignment]


def _is_our_dict(config: Any) -> bool:
    return isinstance(config, dict) and config.get("quant_method") == METHOD


def _obstacle(config: Config) -> UnsupportedScheme | None:
    """What shows, before any weight is read, that some layer cannot run."""
    if config.get("quant_method") is None:
        return UnsupportedScheme("a quantization_config with no quant_method is not supported")
    groups = config.get("config_groups") or {}
    variants: list[Config] = [{"config_groups": {name: each}} for name, each in groups.items()]
    for key in ("dynamic", "extra_config"):
        overrides = [each for each in (config.get(key) or {}).values() if each.get("bits", 4) < 16]
        variants += [{**each, key: None} for each in overrides]
    try:
        for variant in [*variants, {}]:
            refuse_unsupported({**config, **variant}, "layer")
    except UnsupportedScheme as error:
        return error
    return None
