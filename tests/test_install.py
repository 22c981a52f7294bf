"""What a new environment meets: the import, and the compiled library's needs."""

import re
import subprocess
import sys

import pytest
import torch

import decodeops
from decodeops import _library


def test_the_import_loads_little_beyond_torch():
    """This keeps it fast, and independent of the extras."""
    script = "import sys, torch; old = set(sys.modules); import decodeops; print(*set(sys.modules) - old)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    added = {".".join(name.split(".")[:2]) for name in result.stdout.split()}
    own = {
        "decodeops",
        *(f"decodeops.{name}" for name in ("_dtypes", "_library", "formats", "ops", "reference")),
    }
    assert {name for name in added if name.split(".")[0] not in sys.stdlib_module_names} == own
    assert not result.stderr


@pytest.mark.parametrize("version", ["2.10.0+cu128", "2.9.1", "2.10.0a0+b558c98.nv25.11"])
def test_a_torch_that_is_too_old_is_named(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(ImportError, match=f"needs torch 2.11 or later, found {re.escape(version)}"):
        _library._load()


@pytest.mark.parametrize("version", ["2.11.0a0+eb65b36.nv26.2", "2.11.0.dev20260101+cu130", "3.0.0"])
def test_previews_and_later_torches_are_accepted(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    assert _library._load() == _library.PATH


def test_a_tree_that_was_not_built_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(decodeops, "__path__", [str(tmp_path)])
    with pytest.raises(ImportError, match=r"has not been built.*pip install"):
        _library._load()


def test_one_binary_can_serve_every_torch_and_python():
    def readelf(option):
        return subprocess.check_output(["readelf", "--wide", option, _library.PATH], text=True)

    links = readelf("--dynamic")
    system = {"libc", "libm", "libdl", "librt", "libpthread", "libstdc++", "libgcc_s"}
    assert set(re.findall(r"NEEDED.*\[(lib[^.]*)", links)) - system == {"libtorch", "libtorch_cpu"}
    assert not re.search(r"\((RPATH|RUNPATH)\)", links)
    wanted = re.findall(r" UND (\S+)", readelf("--dyn-syms"))
    assert any(name.startswith("aoti_torch_") for name in wanted)
    assert not [name for name in wanted if re.match(r"_?Py|cuda|_Z[A-Z]*(2at|3c10|5torch)", name)]
