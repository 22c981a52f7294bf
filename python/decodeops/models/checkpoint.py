"""A model's files, from a folder or the Hugging Face hub. Only JSON and safetensors are read.

The libraries of the `generate` extra are imported where they are used, so that the decoder needs only torch.
"""

import dataclasses
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from decodeops.formats import UnsupportedScheme
from decodeops.models import layout
from decodeops.models.config import ModelConfig, Settings, UnsupportedModel, read_end_tokens
from decodeops.models.decoder import DTYPES, Decoder, check_cache_size
from decodeops.models.projections import Quantizer, choose_quantizer

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_QUANTIZATION_FILES = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
_DEFAULT_MAX_LENGTH = 4096


class Checkpoint:
    """Reads the config at once, so that a model is refused before its weights are downloaded."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.path.expanduser(name)
        if os.path.isfile(self.name):
            raise NotADirectoryError(f"{self.name} is a file: give the folder that holds config.json")
        self.config = ModelConfig.from_json(_read_json(self._fetch("config.json")))
        if self.config.quantization is not None:
            _refuse_unsupported(self.config.quantization, self.config)
        if path := self._find("generation_config.json"):
            end_tokens = read_end_tokens(_read_json(path)) or self.config.end_tokens
            self.config = dataclasses.replace(self.config, end_tokens=end_tokens)

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        # Given no vocabulary, transformers would make an empty one.
        if not any(map(self._find, ("tokenizer.json", "tokenizer.model", "vocab.json"))):
            raise FileNotFoundError(f"{self.name} has no tokenizer.json, nor any other vocabulary")
        try:
            return AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises no narrower type, and names no file
            raise ValueError(f"transformers cannot load the tokenizer of {self.name}: {error}") from error

    def tensors(self) -> dict[str, Tensor]:
        """Mapped from the files, so they take no memory until they are read."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        tensors: dict[str, Tensor] = {}
        for path in self._shards():
            try:
                tensors |= load_file(path)
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged: {error}") from None
        return tensors

    def separate_quantization(self) -> Settings | None:
        """Older producers describe the quantisation in a file of its own, and not in config.json."""
        path = next(filter(None, map(self._find, _QUANTIZATION_FILES)), None)
        return _read_json(path) if path else None

    def _shards(self) -> list[Path]:
        if path := self._find(_WEIGHTS):
            return [path]
        if not (index := self._find(_INDEX)):
            raise FileNotFoundError(f"found no {_WEIGHTS} or {_INDEX} in {self.name}; pickles are not read")
        files = _read_json(index).get("weight_map")
        if not isinstance(files, dict):
            raise ValueError(f"{index} has no weight_map")
        return [self._fetch(file) for file in sorted(set(map(str, files.values())))]

    def _find(self, file: str) -> Path | None:
        try:
            return self._fetch(file)
        except FileNotFoundError:
            return None

    def _fetch(self, file: str) -> Path:
        if Path(self.name).is_dir():
            if not (path := Path(self.name, file)).is_file():
                raise FileNotFoundError(f"{self.name} has no {file}")
            return path

        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file))
        except errors.HFValidationError:
            raise FileNotFoundError(f"{self.name!r} is neither a folder nor a name on the hub") from None
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            reason = " ".join(str(error).split())
            raise FileNotFoundError(
                f"{self.name} is no folder, and its {file} cannot be had from the hub: {reason}"
            ) from None


def load(
    model: str | os.PathLike[str] | Checkpoint,
    batch_size: int = 1,
    max_length: int | None = None,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    quantize: str | Quantizer | None = None,
    batch_invariant: bool = False,
    progress: bool = False,
) -> Decoder:
    """A Qwen2, Qwen3, Qwen3-MoE or Llama model. Its files are checked before any memory is taken.

    Args:
        model: A Hugging Face name or a folder.
        batch_size: Rows of the KV cache.
        max_length: Tokens that each row can hold. 4096 by default, or the model's limit if that is lower.
        device: The GPU by default, if there is one.
        dtype: bf16 or fp16. By default the checkpoint's, which must then be one of them.
        quantize: "int4", "nvfp4" or a function, for the blocks' matrices. By default they stay as stored.
        batch_invariant: Makes a row's tokens independent of the rest of the batch, and of speculation.
        progress: Shows a progress bar on stderr.
    """
    from tqdm import tqdm

    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model)
    config = checkpoint.config
    max_length = min(_DEFAULT_MAX_LENGTH, config.max_positions) if max_length is None else max_length
    check_cache_size(config, batch_size, max_length)
    choose_quantizer(quantize, config.quantization)
    if dtype is not None and dtype not in DTYPES:
        raise UnsupportedModel(f"dtype must be torch.bfloat16 or torch.float16, got {dtype!r}")

    tensors = checkpoint.tensors()
    if config.quantization is None and any(not each.is_floating_point() for each in tensors.values()):
        config = dataclasses.replace(config, quantization=checkpoint.separate_quantization())
    layout.check_model(config, tensors)
    dtype = dtype or tensors[layout.EMBEDDING].dtype
    if dtype not in DTYPES:
        raise UnsupportedModel(f"the model cannot run in {dtype}: choose a dtype, bfloat16 or float16")

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    decoder = Decoder(
        config, batch_size, max_length, device=device, dtype=dtype, batch_invariant=batch_invariant
    )
    bar = partial(tqdm, desc="Loading", unit="block", leave=False, disable=not progress)
    decoder.load_weights(tensors, quantize=quantize, progress=bar)
    if decoder.device.type == "cuda":
        torch.cuda.empty_cache()  # Of the temporaries of fusing and quantising
    return decoder


def _refuse_unsupported(quantization: Settings, config: ModelConfig) -> None:
    block = config.layers - 1 if config.mixture else 0  # The first blocks may lack experts
    layer = layout.expert_name(0, "up_proj") if config.mixture_of(block) else "mlp.up_proj"
    try:
        layout.read_layer_scheme(quantization, layout.block_prefix(block) + layer)
    except (UnsupportedScheme, UnsupportedModel):
        raise
    except ValueError:
        pass  # A config that lists its layers may leave this one unquantised


def _read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold an object, got a {type(contents).__name__}")
    return contents
