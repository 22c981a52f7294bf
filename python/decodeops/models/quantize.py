"""Quantises a checkpoint into a compressed-tensors folder, one matrix at a time."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decodeops.formats import compressed
from decodeops.linear._stored_names import EXPERT, StoredNames
from decodeops.linear.export import ignored
from decodeops.linear.placement import check_floats, quantised_layers
from decodeops.linear.recipe import Recipe, Rounding
from decodeops.linear.routed import stacks_of, unstack
from decodeops.models import files

_LARGEST_SHARD = 2**31
_COMPANIONS = (
    *files.VOCABULARIES,
    *files.TOKENIZER_SETTINGS,
    "generation_config.json",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "LICENSE",
    "LICENSE.txt",
    "NOTICE",
)


class Summary(NamedTuple):
    layout: compressed.Layout
    matrices: int
    left: dict[str, str]  # The reason for each layer that was not quantised
    bytes_read: int
    bytes_written: int


def quantize_folder(
    model: str, folder: Path, recipe: Recipe, *, device: str, overwrite: bool, progress: bool
) -> Summary:
    """`model` is a Hugging Face name or a folder. `folder` appears only once it is complete."""
    from tqdm import tqdm

    model, folder = files.check_model_name(model), folder.expanduser().resolve()
    _check_destination(model, folder, overwrite)
    settings = files.read_json(files.fetch(model, "config.json"))
    if settings.get("quantization_config") or settings.get("compression_config"):
        raise ValueError(f"{model} is quantised already")
    names = StoredNames(_blank_model(model, settings))
    rounding = Rounding(recipe, names)
    shards = files.find_shards(model, settings)
    source = _Source(names, rounding, shards, device)
    settings.pop("transformers_weights", None)
    settings["quantization_config"] = source.describe()

    total = sum(each.nbytes for each in source.blanks.values())
    bar = tqdm(desc="Quantising", total=total, unit="B", unit_scale=True, leave=False, disable=not progress)
    with bar, _replacing(folder, overwrite) as draft:
        for path in filter(None, (files.find(model, name) for name in _COMPANIONS)):
            files.write_plain_copy(path, draft)
        shard_size = min(_LARGEST_SHARD, max(path.stat().st_size for path in shards))
        written = _write_shards(source.converted(bar.update), draft, shard_size)
        (draft / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    return Summary(rounding.layout, len(source.layers), source.left, total, written)


def _blank_model(model: str, settings: Mapping[str, Any]) -> Any:
    import transformers

    if (family := str(settings.get("model_type"))) not in transformers.CONFIG_MAPPING:
        raise ValueError(f"{model} has model_type={family!r}, which transformers does not know")
    try:
        config = transformers.CONFIG_MAPPING[family].from_dict(json.loads(json.dumps(settings)))
        with torch.device("meta"):
            if config.architectures and hasattr(transformers, config.architectures[0]):
                return getattr(transformers, config.architectures[0])._from_config(config)
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # transformers raises no narrower type
        raise ValueError(f"transformers cannot build a model from the config of {model}: {error}") from error


class _Source:
    """The stored tensors, and what becomes of each."""

    def __init__(self, names: StoredNames, rounding: Rounding, shards: list[Path], device: str) -> None:
        self.names, self.rounding, self.device = names, rounding, device
        located = files.locate_tensors(shards)
        self.paths = {key: path for key, (path, _) in located.items()}
        self.blanks = {key: tensor.to("meta") for key, (_, tensor) in located.items()}
        if layers := quantised_layers(self.blanks, names.wanted):
            raise ValueError(f"{next(iter(layers))} is quantised already")
        check_floats(names, self.blanks, needs_all=names.model.can_generate())

        self.matrices: dict[str, str] = {}  # By the stored layer, the model's module
        self.stacks: dict[str, str] = {}  # By the stored tensor, likewise
        self.layers: list[str] = []  # All that are written quantised
        for key in self.blanks:
            self._assign(key)
        self.has_experts = any(map(EXPERT.fullmatch, self.layers))
        modules = {*self.matrices.values(), *self.stacks.values()}
        self.left = rounding.left | dict.fromkeys(rounding.inputs.keys() - modules, "it is stored fused")
        for name in sorted(modules & rounding.experts.keys()):
            compressed.check_stacked_experts(name, rounding.layout)
        if not modules:
            raise ValueError("the checkpoint has no layer that can be quantised")

    def _assign(self, key: str) -> None:
        (layer, _, kind), (target, pattern) = key.rpartition("."), self.names.place(key)
        module, expert = target.rpartition(".")[0], self.names.place_expert(layer)
        if module not in self.rounding.inputs:
            return
        if kind == "weight" and (expert or (pattern is None and module not in self.rounding.experts)):
            self.matrices[layer] = module
            self.layers.append(layer)
        elif module in self.rounding.experts and pattern is None and self.names.spell_experts(layer):
            experts = self.rounding.experts[module]
            if kind in stacks_of(experts) and not experts.has_bias:
                self.stacks[key] = module
                self.layers += [name for each in self._unstacked(key, self.blanks[key]) for name in each]

    def _unstacked(self, key: str, stack: Tensor) -> Iterator[dict[str, Tensor]]:
        layer, _, kind = key.rpartition(".")
        spelling = self.names.spell_experts(layer) or {}
        for number, matrices in enumerate(unstack(self.rounding.experts[self.stacks[key]], kind, stack)):
            yield {f"{layer}.{number}.{spelling[name]}": matrix for name, matrix in matrices.items()}

    def _floats(self) -> dict[str, Tensor]:
        taken = {*self.stacks, *(f"{layer}.weight" for layer in self.matrices)}
        return {key: blank for key, blank in self.blanks.items() if key not in taken}

    def describe(self) -> dict[str, Any]:
        ignore = ignored(self.names.model, self.matrices.values(), self._floats())
        layouts = dict.fromkeys(self.layers, self.rounding.layout)
        return compressed.describe(layouts, ignore, self.has_experts)

    def converted(self, advance: Any) -> Iterator[dict[str, Tensor]]:
        """The new tensors, those of a layer at a time."""
        from safetensors import safe_open

        def read(key: str) -> Tensor:
            # The pages of a mapped file count as the process's memory until it is closed.
            with safe_open(self.paths[key], "pt") as file:
                tensor = file.get_tensor(key).clone()
            advance(tensor.nbytes)
            return tensor

        def rounded(matrices: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
            results = self.rounding.round({name: each.to(self.device) for name, each in matrices.items()})
            return (compressed.to_tensors(name, each, self.rounding.layout) for name, each in results.items())

        for key in self._floats():
            yield {key: read(key)}
        inputs = {layer: self.blanks[f"{layer}.weight"].shape[-1] for layer in self.matrices}
        for batch in self.rounding.batches(inputs):
            yield from rounded({layer: read(f"{layer}.weight") for layer in batch})
        for key in self.stacks:
            for matrices in self._unstacked(key, read(key)):
                yield from rounded(matrices)


def _write_shards(layers: Iterable[dict[str, Tensor]], folder: Path, shard_size: int) -> int:
    """Returns the bytes of all tensors."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    contents: list[list[str]] = []
    held: dict[str, Tensor] = {}

    def flush() -> None:
        try:
            save_file(held, folder / str(len(contents)), {"format": "pt"})
        except SafetensorError as error:  # As when the disk is full
            raise OSError(f"cannot write the weights: {error}") from None
        contents.append([*held])
        held.clear()

    total = start = 0
    for tensors in layers:
        size = sum(each.nbytes for each in tensors.values())
        if held and total + size - start > shard_size:
            flush()
            start = total
        held.update(tensors)
        total += size
    flush()

    weight_map: dict[str, str] = {}
    for index, keys in enumerate(contents):
        name = f"model-{index + 1:05}-of-{len(contents):05}.safetensors" if contents[1:] else files.WEIGHTS
        (folder / str(index)).rename(folder / name).chmod(folder.stat().st_mode & 0o666)
        weight_map |= dict.fromkeys(keys, name)
    if contents[1:]:
        index_file = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / files.INDEX).write_text(json.dumps(index_file, indent=2) + "\n")
    return total


def _check_destination(model: str, folder: Path, overwrite: bool) -> None:
    if os.path.isdir(model) and Path(model).resolve().is_relative_to(folder):
        raise ValueError(f"{folder} holds the model that is to be quantised: give another folder")
    _check_replaceable(folder, overwrite)


def _check_replaceable(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file")
    if not folder.exists() or not (entries := [*folder.iterdir()]):
        return
    if not overwrite:
        raise FileExistsError(f"{folder} is not empty: give another folder, or --overwrite")
    for entry in entries:  # A mistyped path must not cost anyone their files
        is_weights = entry.name == files.INDEX or entry.match("model*.safetensors")
        if entry.is_dir() or not (is_weights or entry.name in _COMPANIONS):
            raise FileExistsError(
                f"{folder} holds {entry.name}, which --overwrite would delete: move it first"
            )
    config = folder / "config.json"
    if not config.exists() or "quantization_config" not in files.read_json(config):
        raise FileExistsError(f"{folder} holds no quantised model, and --overwrite replaces nothing else")


@contextmanager
def _replacing(folder: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder, which takes the place of `folder` if the block succeeds."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", suffix=".partial", dir=folder.parent))
    draft, old = scratch / "new", scratch / "old"
    try:
        draft.mkdir()
        yield draft
        _check_replaceable(folder, overwrite)  # It may have been filled meanwhile
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(scratch)
