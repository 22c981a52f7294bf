"""Contract, point 6: compiled code writes caches in place, in each layout that the docs show."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import decodeops
from cases import TYPICAL
from support import backends
from support.marks import with_fresh_compiler
from support.memory import bytes_allocated
from support.registry import run, written
from support.tensors import BF16, E4M3, Copier, Random, assert_same_bits, bits, tensors_in

pytestmark = with_fresh_compiler

PAGES, PAGE_SIZE, HEADS, HEAD_SIZE = CACHE = 512, 16, 2, 64
# The shapes of the buffers, and how to take K and V from them.
LAYOUTS = {
    "separate": ([CACHE, CACHE], lambda k, v: (k, v)),
    "stacked": ([(2, *CACHE)], lambda kv: kv.unbind()),
    "stacked-layers": ([(3, 2, *CACHE)], lambda layers: layers[1].unbind()),
    "paired-pages": ([(PAGES, 2, *CACHE[1:])], lambda kv: kv.unbind(1)),
    "head-major": ([(PAGES, HEADS, PAGE_SIZE, 2 * HEAD_SIZE)], lambda kv: kv.transpose(1, 2).chunk(2, dim=3)),
}


def append(k_cache, v_cache, q, k, v, cos_sin, slots):
    decodeops.append_kv(k_cache, v_cache, k, v, slots)


def rotate_append_and_attend(k_cache, v_cache, q, k, v, cos_sin, slots):
    decodeops.rope_append_kv(q, k_cache, v_cache, k, v, cos_sin, slots % 8, slots)
    pages = slots[:, None].clamp(min=0) // PAGE_SIZE
    return decodeops.gqa_paged_decode(q, k_cache, v_cache, None, pages, seq_lens=slots % PAGE_SIZE + 1)


def assert_in_place(backend, step, layout, *, dtype=BF16, stored_as=None, split_inside=False):
    shapes, split = LAYOUTS[layout]

    def make():
        random = Random()
        new = [random.normal((3, HEADS, HEAD_SIZE), BF16) for _ in "qkv"]
        new += [random.normal((8, HEAD_SIZE)), torch.tensor([8000, -1, 17])]
        buffers = [torch.zeros(shape, dtype=stored_as or dtype, device=backend.device) for shape in shapes]
        caches = buffers if split_inside else split(*buffers)
        if stored_as:
            caches = [cache.view(dtype) for cache in caches]
        return buffers, (caches, *Copier(backend.device)(new))

    def function(caches, *new):
        return step(*(split(*caches) if split_inside else caches), *new)

    compiled = torch.compile(function, fullgraph=True)
    _, (code,) = run_and_get_code(compiled, *make()[1])
    if step is append:  # Inductor could also copy a cache onto itself, in a kernel of its own
        assert not re.search(r"async_compile\.(cpp|triton)", code)
    (buffers, args), (expected_buffers, expected_args), results = make(), make(), []
    allocated = bytes_allocated(backend.device, lambda: results.append(compiled(*args)))
    assert allocated < torch.Size(CACHE).numel() / 4  # Room for attention's scratch, but not for a cache
    assert_same_bits((results, buffers), ([function(*expected_args)], expected_buffers))


@backends.on_public_ops
@pytest.mark.parametrize("split_inside", [False, True], ids=["split-outside", "split-inside"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_append_kv(backend, layout, split_inside):
    assert_in_place(backend, append, layout, split_inside=split_inside)


@backends.on_public_ops
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_fp8_cache_in_inference_mode(backend, layout):
    with torch.inference_mode():
        assert_in_place(backend, append, layout, dtype=E4M3)


@backends.on_public_ops
@pytest.mark.parametrize("layout", ["separate", "stacked", "paired-pages"])
def test_an_fp8_cache_that_is_kept_as_bytes(backend, layout):
    assert_in_place(backend, append, layout, dtype=E4M3, stored_as=torch.uint8)


@backends.on_public_ops
@pytest.mark.parametrize("layout", ["stacked", "paired-pages"])
def test_a_layer_that_reads_what_it_wrote(backend, layout):
    assert_in_place(backend, rotate_append_and_attend, layout)


@backends.on_public_ops
@pytest.mark.parametrize("dim", [0, 1], ids=["stacked", "interleaved"])
def test_transfer_kv_to_the_layers_of_one_buffer(backend, dim):
    layers = Random().normal((3, 8, HEADS, HEAD_SIZE)).to(backend.device)
    pools = torch.zeros(3, 512, HEADS, HEAD_SIZE, device=backend.device).movedim(0, dim).contiguous()
    slots = torch.tensor([[200, 3], [7, 1]], device=backend.device)
    args = pools.unbind(dim), layers.unbind(), *slots
    compiled = torch.compile(decodeops.transfer_kv, fullgraph=True)
    compiled(*args)
    pools.zero_()
    assert bytes_allocated(backend.device, lambda: compiled(*args)) < pools.nbytes / 48
    assert_same_bits(pools.movedim(dim, 0)[:, slots[0]], layers[:, slots[1]])


@backends.on_public_ops
@pytest.mark.parametrize(("layout", "graphs"), [("stacked", 1), ("paired-pages", 3), ("head-major", 3)])
def test_one_function_for_each_layer_of_a_buffer(backend, layout, graphs, tmp_path, monkeypatch):
    """With torch's caches on, since they too would hand one layer's graph to the next."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (shape,), split = LAYOUTS[layout]
    pools, expected = (torch.zeros(3, *shape, device=backend.device) for _ in range(2))
    slots = torch.tensor([17], device=backend.device)
    compiled = torch.compile(decodeops.append_kv, fullgraph=True)
    with (
        torch._dynamo.config.patch(error_on_recompile=False, recompile_limit=graphs),
        torch.compiler.config.patch(force_disable_caches=False),
    ):
        for step, layer in enumerate([1, 2, 0, 1], start=1):
            k = torch.full((1, HEADS, HEAD_SIZE), float(step), device=backend.device)
            compiled(*split(pools[layer]), k, -k, slots)
            decodeops.append_kv(*split(expected[layer]), k, -k, slots)
    assert_same_bits(pools, expected)


def in_one_buffer(tensors):
    """Copies that lie one after another, each from a multiple of 64 elements on."""
    sizes = [-(-tensor.numel() // 64) * 64 for tensor in tensors]
    parts = tensors[0].new_empty(sum(sizes)).split(sizes)
    copies = [part[: each.numel()].view(each.shape) for part, each in zip(parts, tensors, strict=True)]
    for copy, tensor in zip(copies, tensors, strict=True):
        bits(copy).copy_(bits(tensor))
    return copies


def twins_among_written(case):
    """The names of the largest group of written tensors that could share a buffer."""
    args = case.args()
    names = [name for name in written(case.op) if isinstance(args[name], torch.Tensor)]
    groups = [[other for other in names if args[other].dtype == args[name].dtype] for name in names]
    return max(groups, key=len, default=[])


@backends.on_public_ops
@pytest.mark.parametrize("case", [case for case in TYPICAL if len(twins_among_written(case)) > 1], ids=str)
def test_every_op_is_given_the_callers_own_memory(backend, case):
    args, names = Copier(backend.device)(case.args()), twins_among_written(case)
    args |= dict(zip(names, in_one_buffer([args[name] for name in names]), strict=True))
    _, (code,) = run_and_get_code(torch.compile(getattr(decodeops, case.op), fullgraph=True), **args)
    assert "empty_strided_cpu((" not in code
    assert "empty_strided_cuda((" not in code
    results = Copier("cpu")(tensors_in([args[name] for name in written(case.op)]))
    assert_same_bits(results, run(backend, case.op, case.args()))
