"""Keeps transformers' `from_pretrained` from taking a folder of 4-bit layers for a float model.

It only warns of tensors that it does not know, or of a quantisation method, and makes those layers random.
But it stops, and quotes the name, if config.json names a weights file that cannot be one. `save_pretrained`
never writes that setting and has no hooks, so it is wrapped. The wrapper is on the base class, since a layer
may be put into a model by hand. A model without such layers is saved as ever.
"""

import functools
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from decodeops.formats.schemes import FORMAT_VERSION, OWN_METHOD

_SETTINGS = {
    "quantization_config": {"quant_method": OWN_METHOD, "format_version": FORMAT_VERSION},
    "transformers_weights": "this model has decodeops' quantized layers, which from_pretrained cannot read. "
    "Load it with decodeops.linear.load_linears or decodeops.models.load",
}


@functools.cache
def guard_save_pretrained(layer_type: type[nn.Module]) -> None:
    """From now on, a transformers model that holds a `layer_type` says so in the config that it saves."""

    def wrap_once_imported(parent: nn.Module, *_: Any) -> None:
        if hasattr(type(parent), "save_pretrained"):  # The instance may be half built
            _wrap(layer_type)

    # Importing transformers takes seconds, so wait until one of its models is built.
    if not _wrap(layer_type):
        register_module_module_registration_hook(wrap_once_imported)


def _wrap(layer_type: type[nn.Module]) -> bool:
    """Returns False if transformers' models are not imported."""
    model_type = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if model_type is None or hasattr(model_type.save_pretrained, "marks_packed_layers"):
        return model_type is not None
    stock = model_type.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(self: Any, *args: Any, **options: Any) -> Any:
        if not any(isinstance(module, layer_type) for module in self.modules()):
            return stock(self, *args, **options)
        # Going back to the original format may fuse layers, whose scales and group sizes cannot be joined.
        with _marked_when_saved(self.config):
            return stock(self, *args, **{"save_original_format": False} | options)

    save_pretrained.marks_packed_layers = True  # type: ignore[attr-defined]
    model_type.save_pretrained = save_pretrained
    return True


@contextmanager
def _marked_when_saved(config: Any) -> Iterator[None]:
    """The model decides whether this process writes the config, and does so before any weight or upload."""

    def save_marked(folder: str | os.PathLike[str], **options: Any) -> None:
        del config.save_pretrained  # Or it would be saved as a setting
        config.save_pretrained(folder, **options)
        path = Path(folder, "config.json")
        path.write_text(
            json.dumps(json.loads(path.read_bytes()) | _SETTINGS, indent=2, sort_keys=True) + "\n"
        )

    config.save_pretrained = save_marked
    try:
        yield
    finally:
        vars(config).pop("save_pretrained", None)
