"""A model's config, tokenizer and weights, and a decoder loaded from them. No pickle is read, and no code."""

import dataclasses
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from decodeops.formats import fp8
from decodeops.formats.schemes import describes_fp8, refuse_unsupported
from decodeops.models import files, layout
from decodeops.models.config import ModelConfig, Settings, UnsupportedModel, read_end_tokens
from decodeops.models.decoder import DTYPES, Decoder, check_cache_size
from decodeops.models.projections import Quantizer, choose_quantizer

_DEFAULT_MAX_LENGTH = 4096
# Unless these have their defaults, transformers' `generate` may choose another token than the likeliest.
_GENERATION_DEFAULTS = {
    "do_sample": False,
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}


class Checkpoint:
    """Reads the config at once, so that a model is refused before its weights are downloaded.

    Attributes:
        generation_settings: Those of the model's own with which transformers would not decode greedily.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = files.check_model_name(name)
        settings = files.read_json(files.fetch(self.name, "config.json"))
        self.config = ModelConfig.from_json(settings)
        self._settings = settings
        if self.config.quantization is not None:
            _refuse_unsupported(self.config.quantization, self.config)
        if path := self._find("generation_config.json"):
            settings = files.read_json(path)
            end_tokens = read_end_tokens(settings) or self.config.end_tokens
            self.config = dataclasses.replace(self.config, end_tokens=end_tokens)
        self.generation_settings = {
            key: settings[key]
            for key, default in _GENERATION_DEFAULTS.items()
            if settings.get(key) not in (None, default)
        }

    def tokenizer(self) -> Any:
        # Given no vocabulary, transformers would make an empty one.
        if not any(map(self._find, files.VOCABULARIES)):
            raise FileNotFoundError(f"{self.name} has no tokenizer.json, nor any other vocabulary")
        if not os.path.isdir(self.name):
            return self._load_tokenizer(self.name)
        # transformers names no damaged file. A byte-order mark stops it, or ends up in the prompt.
        with tempfile.TemporaryDirectory() as folder:
            for path in filter(None, map(self._find, files.VOCABULARIES + files.TOKENIZER_SETTINGS)):
                files.write_plain_copy(path, Path(folder))
            tokenizer = self._load_tokenizer(folder)
        tokenizer.name_or_path = self.name
        return tokenizer

    def tensors(self) -> dict[str, Tensor]:
        """Mapped from the files, so they take no memory until they are read."""
        located = files.locate_tensors(files.find_shards(self.name, self._settings))
        return layout.with_tied_embedding(self.config, {name: each for name, (_, each) in located.items()})

    def _load_tokenizer(self, source: str) -> Any:
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises no narrower type
            reason = " ".join(str(error).replace(source, self.name).split())
            raise ValueError(f"transformers cannot load the tokenizer of {self.name}: {reason}") from error

    def _find(self, file: str) -> Path | None:
        return files.find(self.name, file)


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
    """A Llama, Mistral, Qwen2, Qwen3 or Qwen3-MoE model. Its files are checked before any memory is taken.

    Args:
        model: A Hugging Face name or a folder.
        batch_size: Rows of the KV cache.
        max_length: Tokens that each row can hold. 4096 by default, or the model's limit if that is lower.
        device: The GPU by default, if there is one.
        dtype: bf16 or fp16. By default the checkpoint's, which must then be one of them.
        quantize: "int4", "nvfp4", "fp8" or a function, to round the blocks' matrices.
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
    if config.quantization is None and any(
        not each.is_floating_point() or each.dtype == fp8.DTYPE for each in tensors.values()
    ):
        config = dataclasses.replace(config, quantization=files.separate_quantization(checkpoint.name))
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
    layer = layout.block_prefix(block) + layer
    refuse_unsupported(quantization, layer)
    try:
        if not describes_fp8(quantization, layer):
            layout.read_layer_scheme(quantization, layer)
    except UnsupportedModel:
        raise
    except ValueError:
        pass  # A config that lists its layers may leave this one unquantised
