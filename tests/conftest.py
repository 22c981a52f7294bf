"""Runs each test on its back ends: `-k reference`, `-k emulator` or `-k cuda` picks one."""

import os
import sys

import pytest
import torch

pytest.register_assert_rewrite("oracles", "support")

from support import backends  # noqa: E402

sys.path.append(str(backends.ROOT))  # For the package `benchmark`


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "sanitize: small GPU cases that between them launch every kernel")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except RuntimeError as error:
        if backends.is_beyond_this_gpu(error):
            pytest.skip(str(error))
        raise


def pytest_runtest_teardown():
    """Parallel workers share the GPU, so none holds on to the memory of its largest test."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


@pytest.fixture
def backend(request):
    return backends.load(request.param)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    with (
        torch._dynamo.config.patch(error_on_recompile=True),
        # Otherwise sizes that happen to be equal in the first call are assumed to stay so.
        torch.fx.experimental._config.patch(use_duck_shape=False),
        # A cached graph would hide a changed fake, and these graphs give worker processes nothing to do.
        torch.compiler.config.patch(force_disable_caches=True),
        torch._inductor.config.patch(compile_threads=1),
    ):
        yield


@pytest.fixture
def vast_memory(backend, tmp_path):
    """A little over 8 GiB, of which only the touched pages exist on the host."""
    size = 2**33 + 2**24
    if backend.device == "cpu":
        yield torch.from_file(str(tmp_path / "sparse"), shared=True, size=size, dtype=torch.uint8)
        (tmp_path / "sparse").unlink()
    elif torch.cuda.mem_get_info()[0] < size + 2**30:
        pytest.skip("needs 9 GiB of free GPU memory")
    else:
        yield torch.empty(size, dtype=torch.uint8, device="cuda")


def pytest_generate_tests(metafunc):
    """Gives `backend` every back end, unless the test has a list of its own."""
    chosen = any("backend" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "backend" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("backend", backends.params(*backends.NAMES), indirect=True)
