"""Makes transformers' `save_pretrained` write a model with our layers as a compressed-tensors checkpoint.

Left to itself it would store the layers' buffers, and `from_pretrained` would make those layers random. It
has no hooks, so it is wrapped, on the base class, since a layer may be put into a model by hand. A model
without such layers is saved as ever.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook


@functools.cache
def wrap_save_pretrained(layer_type: type[nn.Module]) -> None:
    def wrap_once_imported(parent: nn.Module, *_: Any) -> None:
        if hasattr(type(parent), "save_pretrained"):  # The instance may be half built
            _wrap(layer_type)

    # Importing transformers takes seconds, so wait until one of its models is built.
    if not _wrap(layer_type):
        register_module_module_registration_hook(wrap_once_imported)


def _wrap(layer_type: type[nn.Module]) -> bool:
    """Returns False if transformers' models are not imported."""
    model_type = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if model_type is None or hasattr(model_type.save_pretrained, "writes_packed_layers"):
        return model_type is not None
    stock = model_type.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(self: Any, *args: Any, **options: Any) -> Any:
        is_packed = any(isinstance(module, layer_type) for module in self.modules())
        if not is_packed or getattr(self, "_hf_peft_config_loaded", False):  # Then only the adapter is saved
            return stock(self, *args, **options)
        from decodeops.linear.export import export  # Which imports the layers

        call = inspect.signature(stock).bind(self, *args, **options)
        given = call.arguments
        tensors, settings = export(self, given.get("state_dict"), given.get("save_original_format", True))
        given.update(state_dict=tensors, save_original_format=False)
        with _changed(self.config, settings), _changed(self, {"hf_quantizer": None}):
            return stock(*call.args, **call.kwargs)

    save_pretrained.writes_packed_layers = True  # type: ignore[attr-defined]
    model_type.save_pretrained = save_pretrained
    return True


@contextmanager
def _changed(owner: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Other models may share the config."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)
