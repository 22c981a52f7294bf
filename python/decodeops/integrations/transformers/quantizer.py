"""The quantizer through which `from_pretrained` builds our layers.

transformers reads every tensor, renames it and puts it on its device. A quantised layer's tensors wait there,
as buffers of the module that they are to replace, and float matrices are rounded as they arrive. The modules
are exchanged once all is loaded, so transformers' initialisation only meets those that it knows.
"""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightRenaming
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer

from decodeops._dtypes import FLOATS
from decodeops.formats.checkpoints import Packed
from decodeops.formats.schemes import refuse_unsupported
from decodeops.formats.spare import is_spare
from decodeops.integrations.transformers.config import DecodeopsConfig
from decodeops.linear._stored_names import StoredNames, some
from decodeops.linear.modules import PackedLinear, layer_for
from decodeops.linear.placement import Replacement, check_floats, check_tensor, plan, quantised_layers
from decodeops.linear.recipe import Recipe, Rounding
from decodeops.linear.routed import experts_for, stacks_of, unstack
from decodeops.models.files import check_model_name, separate_quantization

_WAITING = "decodeops_stored_"


class DecodeopsQuantizer(HfQuantizer):
    quantization_config: DecodeopsConfig
    is_trainable = False
    is_compileable = True

    def __init__(self, quantization_config: DecodeopsConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._model: Any = None
        self._loading: _Reading | _Quantising | None = None

    def is_serializable(self, *args: Any) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        places = {str(each) for each in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("decodeops' layers cannot be offloaded: give a device_map of GPUs alone")

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._model, self._files = model, options.get("checkpoint_files")

    def update_weight_conversions(
        self, weight_conversions: list[Any], *args: Any, **options: Any
    ) -> list[Any]:
        """Only here are the rules known, with the caller's `key_mapping`. The device map comes later."""
        model, config = self._model, self.quantization_config
        if model is None or self._loading is not None:
            return weight_conversions
        if self._files is None and config.stored is not None:
            raise ValueError("a quantised state_dict cannot be read: use decodeops.linear.load_linears")
        if self._files:
            check_model_name(Path(self._files[0]).parent)  # Without PEFT, transformers ignores an adapter
        names = StoredNames(model, weight_conversions)
        tensors = {key: each for file in self._files or () for key, each in load_state_dict(file).items()}
        self._blanks, self._in_fp32 = dict(names.wanted), names.kept_in_fp32()
        self.pre_quantized = config.stored is not None or bool(quantised_layers(tensors, names.wanted))
        if not self.pre_quantized:
            check_floats(names, tensors, needs_all=bool(tensors) and model.can_generate())
            self._loading = _Quantising(Rounding(config.recipe(), names), model, config.batch_invariant)
            return weight_conversions
        if config.weights is not None or config.recipe() != Recipe():
            raise ValueError("the checkpoint is quantised already, so it cannot be quantised at load")
        self._loading = _Reading(names, config, tensors)
        return [*weight_conversions, self._loading.renaming]

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> Any:
        if _WAITING in converter.target_patterns[0]:
            return None
        return super().get_new_dtype(converter, param, dtype)

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return isinstance(self._loading, _Quantising) and param_name in self._loading.parameters

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        return 1 if self.quantization_config.weights == "fp8" else 0.6  # With the scales

    def get_quantize_ops(self) -> Any:
        return self._loading

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        loading, blanks = self._loading, self._blanks
        self._model, self._loading, self._blanks = None, None, {}
        assert loading is not None
        if getattr(model, "_device_mesh", None) is not None:
            raise ValueError("decodeops' layers cannot be sharded by a tp_plan or a distributed_config")
        for name in loading.modules:
            _install(model, name, loading.build(name))

        # Some releases leave the shape and the dtype of every tensor to the quantizer.
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name in blanks and name.rpartition(".")[0] not in loading.modules:
                check_tensor(name, tensor, blanks[name])
                if tensor.dtype in FLOATS:
                    tensor.data = tensor.data.to(
                        torch.float32 if name in self._in_fp32 else blanks[name].dtype
                    )
        if isinstance(model.get_output_embeddings(), PackedLinear):
            model.config.tie_word_embeddings = False
        return model


def _install(model: nn.Module, name: str, new: nn.Module | Tensor) -> None:
    old = model.get_submodule(name)
    if isinstance(new, Tensor):
        old.weight = nn.Parameter(new)
        return
    for module in new.modules():
        module._is_hf_initialized = True  # type: ignore[assignment]
    if hook := getattr(old, "_hf_hook", None):  # It brings the inputs to the module's GPU
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)
    model.set_submodule(name, new.train(old.training))


def _refuse_surplus(names: StoredNames, tensors: Mapping[str, Tensor]) -> None:
    """transformers would only list them, and run another model than the checkpoint's."""
    surplus = [
        key
        for key, tensor in tensors.items()
        if not any(name in names.wanted or names.is_unwanted(name) for name in names.targets(key))
        and not is_spare(key, tensor)
    ]
    if surplus:
        raise ValueError(
            f"{type(names.model).__name__} has no place for {some(surplus)} of the checkpoint: "
            "load it with the class and the config that it is for"
        )


class _Lookup(WeightRenaming):
    """Renames whole keys, after all of the model's own rules."""

    def __init__(self, table: Mapping[str, str]) -> None:
        super().__init__(_WAITING, _WAITING)
        self.table = table

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.table.get(source_key, source_key), None


class _Reading:
    """Loads a quantised checkpoint."""

    def __init__(self, names: StoredNames, config: DecodeopsConfig, tensors: Mapping[str, Tensor]) -> None:
        self.model, table = names.model, {}
        stored = config.stored or separate_quantization(self.model.config.name_or_path)
        refuse_unsupported(stored)
        self.modules: dict[str, Replacement]
        self.modules, homeless = plan(names, stored, tensors, config.batch_invariant)
        taken = {key for each in self.modules.values() for key in each.keys}
        replaced = {f"{name}.{key}" for name, each in self.modules.items() for key in each.parameters}
        try:
            floats = {key: tensor for key, tensor in tensors.items() if key not in taken}
            check_floats(names, floats, needs_all=self.model.can_generate(), besides=replaced)
        except ValueError as error:
            if not homeless:
                raise
            raise ValueError(f"{error}; and the model has no place for its {some(homeless)}") from None
        if self.model.can_generate():  # Any other leaves the checkpoint's head out on purpose
            _refuse_surplus(names, floats)

        for name, replacement in self.modules.items():
            module = self.model.get_submodule(name)
            for key in replacement.parameters:  # Initialisation still finds them, and the loader does not
                vars(module)[key] = module._parameters.pop(key)
                self.model.all_tied_weights_keys.pop(f"{name}.{key}", None)
            for index, key in enumerate(replacement.keys):
                module.register_buffer(f"{_WAITING}{index}", torch.empty_like(tensors[key], device="meta"))
                for rule in names.renamings:
                    key, _ = rule.rename_source_key(key)
                table[key] = f"{name}.{_WAITING}{index}"
        self.renaming = _Lookup(table)

    def build(self, name: str) -> nn.Module | Tensor:
        module, (keys, build, parameters) = self.model.get_submodule(name), self.modules[name]
        for key in parameters:
            del vars(module)[key]
        new = build({key: module._buffers.pop(f"{_WAITING}{index}") for index, key in enumerate(keys)})
        if isinstance(new, PackedLinear) and new.bias is not None:
            new.bias.data = new.bias.data.to(self.model.config.dtype)
        return new


class _Quantising(ConversionOps):
    """Rounds a float checkpoint. It keeps the results, and leaves the modules empty weights."""

    def __init__(self, rounding: Rounding, model: nn.Module, batch_invariant: bool) -> None:
        self.rounding, self.model, self.batch_invariant = rounding, model, batch_invariant
        self.modules = rounding.inputs
        linears = {name: k for name, (k, *_) in self.modules.items() if name not in rounding.experts}
        self.batch_of = {name: batch for batch in rounding.batches(linears) for name in batch}
        keys = [f"{name}.weight" for name in linears]
        keys += [f"{name}.{key}" for name, each in rounding.experts.items() for key in stacks_of(each)]
        self.parameters = {key: model.get_parameter(key) for key in keys}
        self.arrived: dict[str, Tensor] = {}
        self.packed: dict[str, Packed] = {}

    def convert(self, input_dict: dict[str, Any], *args: Any, **options: Any) -> dict[str, Any]:
        for key in input_dict.keys() & self.parameters.keys():
            value, (name, _, own) = input_dict[key], key.rpartition(".")
            tensor = value[0] if isinstance(value, list) else value
            check_tensor(key, tensor, self.parameters[key])
            input_dict[key] = tensor.new_empty(0)
            if name in self.rounding.experts:
                for number, matrices in enumerate(unstack(self.rounding.experts[name], own, tensor)):
                    self.packed |= self.rounding.round(
                        {f"{name}.{number}.{k}": v for k, v in matrices.items()}
                    )
                continue
            self.arrived[name] = tensor
            if all(each in self.arrived for each in self.batch_of[name]):
                self.packed |= self.rounding.round(
                    {each: self.arrived.pop(each) for each in self.batch_of[name]}
                )
        return input_dict

    def build(self, name: str) -> nn.Module:
        module: Any = self.model.get_submodule(name)
        if name not in self.rounding.experts:
            return self._layer(name, module.bias)
        count = len(self.parameters[f"{name}.down_proj"])
        experts: dict[int, dict[str, PackedLinear]] = defaultdict(dict)
        for stack, projections in stacks_of(module).items():
            key = f"{stack}_bias"
            biases = [*unstack(module, key, getattr(module, key))] if module.has_bias else [{}] * count
            for number, bias in enumerate(biases):
                experts[number] |= {p: self._layer(f"{name}.{number}.{p}", bias.get(p)) for p in projections}
        return experts_for(module, [*experts.values()], module.down_proj.dtype)

    def _layer(self, name: str, bias: Tensor | None) -> PackedLinear:
        if name not in self.packed:
            raise ValueError(f"the checkpoint lacks {name}.weight, or a matrix that shares its scale")
        return layer_for(self.packed.pop(name), bias, batch_invariant=self.batch_invariant)
