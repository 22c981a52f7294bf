"""Keeps transformers' `from_pretrained` from taking a folder of 4-bit layers for a float model.

It only warns of tensors that it does not know, or of a quantisation method, and makes those layers random.
But it stops, and quotes the name, if config.json names a weights file that cannot be one. `save_pretrained`
never writes that setting and has no hooks, so it is wrapped. A model without such layers is saved as ever.
"""

import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

from torch import nn

from decodeops.formats.schemes import FORMAT_VERSION, OWN_METHOD

_SETTINGS = {
    "quantization_config": {"quant_method": OWN_METHOD, "format_version": FORMAT_VERSION},
    "transformers_weights": "this model has decodeops' quantized layers, which from_pretrained cannot read. "
    "Load it with decodeops.linear.load_linears or decodeops.models.load",
}


def guard_save_pretrained(layer_type: type[nn.Module]) -> None:
    """From now on, a transformers model that holds a `layer_type` says so in the config that it saves."""
    model_type = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if model_type is None or hasattr(model_type.save_pretrained, "marks_packed_layers"):
        return
    stock = model_type.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(self: Any, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> Any:
        is_packed = any(isinstance(module, layer_type) for module in self.modules())
        if is_packed and options.get("push_to_hub"):  # It would upload the config before it is marked
            raise ValueError("a model with decodeops' layers must be uploaded with its push_to_hub method")
        result = stock(self, save_directory, *args, **options)
        path = Path(save_directory, "config.json")  # Absent if only an adapter was saved
        if is_packed and options.get("is_main_process", True) and path.exists():
            settings = json.loads(path.read_bytes()) | _SETTINGS
            path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
        return result

    save_pretrained.marks_packed_layers = True  # type: ignore[attr-defined]
    model_type.save_pretrained = save_pretrained
