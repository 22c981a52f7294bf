"""scikit-build-core, which also asks for NVIDIA's PyPI compiler where no CUDA toolkit is installed."""

from cuda_toolkit import PYPI_COMPILER, find_nvcc
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403  The other hooks are used as they are

ConfigSettings = dict[str, str | list[str]] | None


def _compiler_requirements() -> list[str]:
    return [] if find_nvcc() else PYPI_COMPILER


def get_requires_for_build_wheel(config_settings: ConfigSettings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _compiler_requirements()


def get_requires_for_build_editable(config_settings: ConfigSettings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _compiler_requirements()
