"""Each family of ops has a module of its own in `cases` and in `oracles`."""

import importlib
import pkgutil


def tables(package, name):
    """What the package's modules hold under that name."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    modules = [importlib.import_module(module.name) for module in found]
    return [getattr(module, name) for module in modules if hasattr(module, name)]
