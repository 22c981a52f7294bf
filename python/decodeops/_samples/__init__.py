"""CPU arguments with which `decodeops check` runs each op. Every module here has a `samples()`."""

import importlib
import pkgutil
from typing import Any

Arguments = dict[str, Any]


def by_op() -> dict[str, Arguments]:
    modules = [importlib.import_module(each.name) for each in pkgutil.iter_modules(__path__, f"{__name__}.")]
    return {op: args for module in modules for op, args in module.samples().items()}
