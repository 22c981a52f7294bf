"""The cases of each family of ops."""

import importlib
import pkgutil

from benchmark.case import Suite

SUITES: list[Suite] = [
    suite
    for family in pkgutil.iter_modules(__path__, f"{__name__}.")
    for suite in importlib.import_module(family.name).SUITES
]
