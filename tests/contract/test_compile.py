"""Contract, point 2: the ops trace and compile."""

import io

import pytest
import torch

import decodeops
from cases import TYPICAL, attention_inputs, gemv
from support import backends
from support.marks import with_fresh_compiler
from support.registry import overload, results_of, run
from support.tensors import E4M3, Copier, Random, assert_same_bits, tensors_in

pytestmark = with_fresh_compiler
each_op = pytest.mark.parametrize("case", TYPICAL, ids=str)


@backends.on_public_ops
@each_op
def test_opcheck(backend, case):
    args = Copier(backend.device)(case.args())
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if not any(tensor.dtype == E4M3 for tensor in tensors_in(args)):  # Which the schema test cannot compare
        checks.append("test_schema")
    torch.library.opcheck(overload(case.op), (), args, test_utils=checks)


@backends.on_public_ops
@each_op
def test_one_graph_serves_every_batch_size(backend, case):
    compiled = torch.compile(getattr(decodeops, case.op), fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in (5, 9, 18):
        args = case.args(batch=batch)
        results = results_of(case.op, args, backend.call(compiled, **args))
        assert_same_bits(results, run(backend, case.op, case.args(batch=batch)))


class OneOp(torch.nn.Module):
    def __init__(self, op, args):
        super().__init__()
        self.op = op
        self.constants = {name: x for name, x in args.items() if not tensors_in(x)}

    def forward(self, tensors):
        return getattr(decodeops, self.op)(**tensors, **self.constants)


@backends.on_public_ops
@each_op
def test_export_save_and_load(backend, case):
    def tensors_of(args):
        return {name: x for name, x in args.items() if tensors_in(x)}

    example = Copier(backend.device)(case.args())
    program = torch.export.export(OneOp(case.op, example), (tensors_of(example),))
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file)
    assert f"decodeops.{case.op}.default" in loaded.graph_module.code

    args = case.args(seed=1)
    results = results_of(case.op, args, backend.call(loaded.module(), tensors_of(args)))
    assert_same_bits(results, run(backend, case.op, case.args(seed=1)))


def decode_step(int4, dense, paged, fp4):
    """All six core ops, each fed by the ones before it."""
    q = decodeops.gemv_int4(**int4).unflatten(1, (4, 64))
    out, lse = decodeops.merge_state(
        *decodeops.flash_decode(q, **dense), *decodeops.gqa_paged_decode(q, **paged)
    )
    logits = decodeops.fp4_gemv(x=out.flatten(1), **fp4)
    return decodeops.argmax(logits), logits, lse


def decode_step_args(batch, seed, device):
    random = Random(seed)
    lengths = random.integers((batch,), 1, 60).tolist()
    dense = attention_inputs.decode(random, lengths, table="dense", width=64)
    paged = attention_inputs.decode(random, lengths, page_size=64)
    fp4 = gemv.fp4(random, n=300, k=256)
    del dense["q"], paged["q"], fp4["x"]
    return Copier(device)((gemv.int4(random, n=256, batch=batch), dense, paged, fp4))


@backends.on_public_ops
def test_six_ops_compile_into_one_dynamic_graph(backend):
    compiled = torch.compile(decode_step, fullgraph=True, dynamic=True)
    for batch in (3, 7, 20):
        args = decode_step_args(batch, batch, backend.device)
        assert_same_bits(compiled(*args), decode_step(*args))


@pytest.mark.cuda
def test_six_ops_run_under_reduce_overhead():
    counters = torch._dynamo.utils.counters
    counters.clear()
    compiled = torch.compile(decode_step, fullgraph=True, dynamic=True, mode="reduce-overhead")
    for seed in range(4):  # A warm-up, a capture, then replays
        args = decode_step_args(5, seed, "cuda")
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_bits(compiled(*args), decode_step(*args))
    assert counters["inductor"]["cudagraph_skips"] == 0
