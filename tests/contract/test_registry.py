"""Every registered op has all its parts, and the parts agree with its schema."""

import inspect
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_map_only

import decodeops
from cases import CASES, EMPTY, TYPICAL
from decodeops import reference
from decodeops.ops.attention import AttentionOptions
from decodeops.ops.gemv import Fusions
from oracles import ORACLES
from support import backends
from support.registry import OPS, overload, results_of, schema, written
from support.tensors import FLOATS, assert_same_bits, tensors_in

each_op = pytest.mark.parametrize("op", OPS)


def test_the_package_exports_the_registered_ops():
    assert sorted(decodeops.__all__) == OPS


def test_case_names_are_distinct():
    assert len(set(map(str, CASES))) == len(CASES)


@each_op
def test_op_has_a_specification_an_oracle_and_cases(op):
    functional = op.removesuffix("_out")
    assert functional in reference.__all__
    assert functional in ORACLES
    assert op in {case.op for case in TYPICAL}
    assert op in {case.op for case in EMPTY}
    assert any(case.sanitize for case in CASES if case.op == functional)


@each_op
def test_typical_cases_pass_every_tensor(op):
    args = {name: value for case in TYPICAL if case.op == op for name, value in case.args().items()}
    tensors = {argument.name for argument in schema(op).arguments if "Tensor" in str(argument.type)}
    assert tensors == {name for name, value in args.items() if tensors_in(value)}


@each_op
def test_wrapper_is_documented_and_has_the_schemas_arguments(op):
    wrapper = getattr(decodeops, op)
    assert wrapper.__doc__
    parameters = dict(inspect.signature(wrapper).parameters)
    shared = {"options": AttentionOptions, "fusions": Fusions}
    options = [key for name in shared if parameters.pop(name, None) for key in shared[name].__annotations__]
    assert [*parameters, *options] == [argument.name for argument in schema(op).arguments]
    for parameter, argument in zip(parameters.values(), schema(op).arguments, strict=False):
        assert parameter.annotation is not parameter.empty
        assert (parameter.kind == parameter.KEYWORD_ONLY) == argument.kwarg_only
        assert parameter.default == (
            argument.default_value if argument.has_default_value() else parameter.empty
        )


@each_op
def test_op_either_returns_or_writes(op):
    assert bool(schema(op).returns) != bool(written(op))


@each_op
def test_fake_predicts_every_cases_results(op):
    def layouts(args):
        results = results_of(op, args, overload(op)(**args))
        return [(result.dtype, result.shape, result.is_contiguous()) for result in results]

    def as_meta(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    for case in CASES:
        if case.op == op and not case.large:
            args = case.args()
            assert layouts(tree_map_only(torch.Tensor, as_meta, args)) == layouts(args), case


@each_op
def test_a_meta_tensor_among_real_ones_is_refused(op):
    args = next(case for case in TYPICAL if case.op == op).args()
    tensors = {name: value for name, value in args.items() if isinstance(value, torch.Tensor)}
    if len(tensors) == 1:
        pytest.skip("it takes one tensor")
    for name, tensor in tensors.items():
        message = (
            rf"^{op}: ({name} must be on cpu as \w+ is, got meta|\w+ must be on meta as {name} is, got cpu)"
        )
        with pytest.raises(RuntimeError, match=message):
            overload(op)(**args | {name: tensor.to("meta")})


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_autocast_changes_no_result(case):
    def results():
        args = case.args()
        return results_of(case.op, args, overload(case.op)(**args))

    expected = results()
    with torch.autocast("cpu"):
        got = results()
    assert_same_bits(got, expected)


@pytest.mark.parametrize("op", [op for op in OPS if written(op)])
def test_written_tensors_stay_out_of_autograd(op):
    args = next(case for case in TYPICAL if case.op == op).args()
    for name, value in args.items():
        if isinstance(value, torch.Tensor) and value.dtype in FLOATS and name not in written(op):
            value.requires_grad_()
    overload(op)(**args)
    assert not any(result.requires_grad for result in results_of(op, args, None))


IMPORT_SCRIPT = """
import ctypes, sys, torch

def driver_status():  # An error code until someone has called cuInit
    if sys.argv[1] == "cuda":
        return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))

before = driver_status()
import decodeops
assert driver_status() == before
assert not torch.cuda.is_initialized()
assert "torch._dynamo" not in sys.modules
"""


@backends.on_public_ops
def test_import_leaves_the_gpu_and_the_compiler_alone(backend):
    subprocess.run([sys.executable, "-c", IMPORT_SCRIPT, backend.device], check=True)
