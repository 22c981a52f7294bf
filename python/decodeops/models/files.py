"""Finds and reads a model's files, in a folder or on the Hugging Face hub, and says what is wrong with one.

The libraries of the `generate` extra are imported where they are used, so that the decoder needs only torch.
"""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from decodeops.models.config import UnsupportedModel

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json"
TOKENIZER_SETTINGS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
)
_QUANTIZATION_FILES = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
# How files that are often saved under another's name begin.
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself: run `git lfs pull`",
    b"<!doctype html": "a web page, not the file itself: download it again",
}


class NotDownloaded(FileNotFoundError):
    """The hub may well have the file, but it cannot be reached or denies access."""


def check_model_name(name: str | os.PathLike[str]) -> str:
    model = os.path.expanduser(name)
    if os.path.isfile(model):
        raise NotADirectoryError(f"{model} is a file: give the folder that holds config.json")
    if find(model, "adapter_config.json"):
        raise UnsupportedModel(
            f"{model} has an adapter_config.json, and adapters are not supported: merge it into the "
            "weights with PEFT's merge_and_unload and save those, or remove it to run the base model"
        )
    return model


def fetch(model: str, file: str) -> Path:
    """Raises FileNotFoundError if the folder or the hub does not give it."""
    if not Path(model).is_dir():
        return _download(model, file)
    path = Path(model, file)
    if path.is_symlink() and not path.exists():  # As in a copy of a snapshot from the hub's cache
        raise OSError(f"{path} is a link to {os.readlink(path)}, which does not exist")
    if not path.is_file():
        raise FileNotFoundError(f"{model} has no {file}")
    return path


def find(model: str, file: str) -> Path | None:
    try:
        return fetch(model, file)
    except FileNotFoundError:
        return None


def find_shards(model: str, settings: Mapping[str, Any]) -> list[Path]:
    """`settings` are those of config.json, which may name the file of the weights."""
    named = str(settings.get("transformers_weights"))
    if named.endswith(".safetensors"):
        return [fetch(model, named)]
    if named.endswith(".safetensors.index.json"):
        return _indexed_shards(model, fetch(model, named))
    try:
        return [fetch(model, WEIGHTS)]
    except FileNotFoundError as error:
        if index := find(model, INDEX):
            return _indexed_shards(model, index)
        if isinstance(error, NotDownloaded):
            raise
    other = next((f", though it has {path.name}" for path in Path(model).glob("*.safetensors")), "")
    raise FileNotFoundError(
        f"found no {WEIGHTS} or {INDEX} in {model}{other}; GGUF files and pickles are not read"
    )


def _indexed_shards(model: str, index: Path) -> list[Path]:
    shards = read_json(index).get("weight_map")
    if not (shards and isinstance(shards, dict) and all(isinstance(x, str) for x in shards.values())):
        raise ValueError(f"{index} must have a weight_map from the tensors' names to their files")
    try:
        return [fetch(model, shard) for shard in sorted(set(shards.values()))]
    except FileNotFoundError as error:
        raise FileNotFoundError(f"a shard that {INDEX} names is missing: {error}") from None


def locate_tensors(shards: Iterable[Path]) -> dict[str, tuple[Path, Tensor]]:
    """Each with its file, from which it is mapped."""
    located: dict[str, tuple[Path, Tensor]] = {}
    for path in shards:
        for name, tensor in read_tensors(path).items():
            _, first = located.setdefault(name, (path, tensor))
            if first is not tensor and not (first.dtype == tensor.dtype and first.equal(tensor)):
                raise ValueError(f"{path} holds {name}, for which another shard has other values")
    return located


def separate_quantization(model: str) -> dict[str, Any] | None:
    """Older producers describe the quantisation in a file of its own, and not in config.json."""
    path = next(filter(None, (find(model, name) for name in _QUANTIZATION_FILES)), None)
    return read_json(path) if path else None


def _download(model: str, file: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, file))
    except errors.HFValidationError:
        raise FileNotFoundError(f"{model!r} is neither a folder nor a name on the hub") from None
    except errors.LocalEntryNotFoundError as error:
        raise NotDownloaded(
            f"{model} is no folder, its {file} is not in the cache, and the download failed: "
            + _one_line(error.__cause__ or error)
        ) from None
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        raise FileNotFoundError(
            f"{model} is no folder, and its {file} cannot be had from the hub: {_one_line(error)}"
        ) from None


def read_text(path: Path) -> str:
    _refuse_impostors(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not valid UTF-8, at byte {error.start}") from None


def read_json(path: Path) -> dict[str, Any]:
    _refuse_impostors(path)
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold an object, got a {type(contents).__name__}")
    return contents


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Mapped from the file, so they take no memory until they are read."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    _refuse_impostors(path)
    try:
        return load_file(path)
    except SafetensorError as error:
        size = path.stat().st_size
        raise ValueError(f"{path} is truncated or damaged, at {size:,} bytes: {error}") from None


def write_plain_copy(path: Path, folder: Path) -> None:
    """A checked copy, whose text is UTF-8 with no byte-order mark."""
    copy = folder / path.name
    if path.suffix == ".json":
        copy.write_text(json.dumps(read_json(path)))
    elif path.suffix == ".jinja" or path.name == "merges.txt":
        copy.write_text(read_text(path), encoding="utf-8")
    else:
        _refuse_impostors(path)
        copy.write_bytes(path.read_bytes())


def _refuse_impostors(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64).lower()
    for beginning, description in _IMPOSTORS.items():
        if start.startswith(beginning):
            raise ValueError(f"{path} is {description}")


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
