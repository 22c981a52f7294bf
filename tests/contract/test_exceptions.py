"""Contract, point 7: a failure that is not the arguments' fault reaches the caller as what it is."""

import contextlib
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import decodeops
from cases import TYPICAL, gemv, scaled
from support import backends
from support.registry import overload, results_of, written
from support.tensors import BF16, FLOATS, Copier, Random, assert_same_bits, embedded

each_op = pytest.mark.parametrize("case", TYPICAL, ids=str)


class FailingReference(TorchDispatchMode):
    """Lets one of the library's ops through, and raises at the first of torch's that it calls."""

    def __init__(self, error):
        super().__init__()
        self.error = error

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten":
            raise self.error
        with self:
            return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs or {})


@each_op
@pytest.mark.parametrize("kind", [KeyboardInterrupt, MemoryError, ZeroDivisionError])
def test_an_exception_in_a_reference_keeps_its_type(case, kind, capfd):
    args, error = case.args(), kind("planted")
    with pytest.raises(kind) as caught, FailingReference(error):
        overload(case.op)(**args)
    assert caught.value is error
    assert any("reference" in entry.path.parts for entry in caught.traceback)
    assert capfd.readouterr().err == ""


@backends.on_public_ops
@each_op
def test_a_backward_pass_raises(backend, case):
    args = Copier(backend.device)(case.args())
    expected = results_of(case.op, args, overload(case.op)(**args))
    args = Copier(backend.device)(case.args())
    for name, value in args.items():
        if isinstance(value, torch.Tensor) and value.dtype in FLOATS:
            args[name] = value.requires_grad_().view_as(value)
    results = results_of(case.op, args, overload(case.op)(**args))
    assert_same_bits(results, expected)
    for result in results:
        if result.requires_grad and result.dtype in FLOATS:
            with pytest.raises(RuntimeError, match=f"{case.op} has no gradient"):
                result.sum().backward()


@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize("in_place", [False, True], ids=["result", "written"])
def test_a_skip_connection_gets_no_partial_gradient(compiler, in_place):
    def block(x, weight):
        if not in_place:
            return x + decodeops.rmsnorm(x, weight)
        hidden = x * 2
        decodeops.fused_add_rmsnorm(hidden, torch.ones(2, 8), weight)
        return x + hidden

    torch.compiler.reset()
    x, weight = torch.ones(2, 8, requires_grad=True), torch.full((8,), 3.0)
    out = (torch.compile(block, backend=compiler, fullgraph=True) if compiler else block)(x, weight)
    torch.testing.assert_close(out, torch.full((2, 8), 4.0))
    with pytest.raises(RuntimeError, match="rmsnorm has no gradient"):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated")
def test_a_trace_holds_the_op_though_its_weight_requires_a_gradient():
    x, weight = Random().normal((2, 8)), torch.ones(8, requires_grad=True)
    traced = torch.jit.trace(lambda x, weight: decodeops.rmsnorm(x, weight), (-x, weight))
    assert_same_bits(traced(x, weight.detach()), decodeops.rmsnorm(x, weight.detach()))


@contextlib.contextmanager
def gpu_with_room_for(size):
    """Forbids torch's allocator to grow, and takes all that it holds but for one block."""
    room, hoard = torch.empty(size, dtype=torch.uint8, device="cuda"), []
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        for block in (2**24, 2**20 + 512, 2**16, 2**12, 512):
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    hoard.append(torch.empty(block, dtype=torch.uint8, device="cuda"))
        del room
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def assert_runs_out(op, args, room=0):
    for function in (getattr(decodeops, op), overload(op), getattr(torch.ops.decodeops, op)):
        with gpu_with_room_for(room), pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            function(**args)


@pytest.mark.cuda
@pytest.mark.parametrize("case", [case for case in TYPICAL if not written(case.op)], ids=str)
def test_no_memory_for_a_result(case):
    args = Copier("cuda")(case.args())
    expected = results_of(case.op, args, overload(case.op)(**args))
    assert_runs_out(case.op, args)
    assert_same_bits(results_of(case.op, args, overload(case.op)(**args)), expected)


@pytest.mark.cuda
def test_no_memory_for_a_copy_of_an_argument():
    x = embedded(torch.ones(4, 64, device="cuda"), inner_step=2)
    assert_runs_out("fused_add_rmsnorm", {"x": x, "residual": x.clone(), "weight": x[0].clone()})


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("op", "make"),
    [("gemv_int4", gemv.int4), ("fp4_gemv", gemv.fp4), ("scaled_gemv", partial(scaled.scaled, x_dtype=BF16))],
)
def test_no_memory_in_an_op_that_another_calls(op, make):
    """The result fits, but not the dequantised weights."""
    args = Copier("cuda")(make(Random(), n=256, k=1024, batch=2100))
    assert_runs_out(op, args, room=overload(op)(**args).nbytes)


@pytest.mark.cuda
def test_no_memory_in_compiled_code():
    x = torch.ones(4, 64, device="cuda")
    compiled = torch.compile(decodeops.argmax, fullgraph=True)
    compiled(x)
    with gpu_with_room_for(0), pytest.raises(torch.OutOfMemoryError):
        compiled(x)
