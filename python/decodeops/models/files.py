"""Finds and reads a model's files, in a folder or on the Hugging Face hub, and says what is wrong with one.

The libraries of the `generate` extra are imported where they are used, so that the decoder needs only torch.
"""

import json
import os
from pathlib import Path
from typing import Any

from torch import Tensor

# How files that are often saved under another's name begin.
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself: run `git lfs pull`",
    b"<!doctype html": "a web page, not the file itself: download it again",
}


class NotDownloaded(FileNotFoundError):
    """The hub may well have the file, but it cannot be reached or denies access."""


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
    elif path.suffix in (".txt", ".jinja"):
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
