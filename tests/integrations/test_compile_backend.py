"""The torch.compile back end: what it replaces, what it keeps and why, and that results stay the same."""

import importlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from decodeops.integrations import torch_compile
from decodeops.integrations.torch_compile import Backend, _graph
from support import backends
from support.tensors import BF16, F16, F32, Copier, Random

sdpa = F.scaled_dot_product_attention
gqa = partial(sdpa, enable_gqa=True)
WIDE, LONG = 2048, 20000  # Rows for which a norm and an argmax are worth replacing


@pytest.fixture(autouse=True)
def compiler_settings():
    torch.compiler.reset()
    with (
        torch._inductor.config.patch(compile_threads=1),
        torch.fx.experimental._config.patch(use_duck_shape=False),
    ):
        yield


@pytest.fixture
def inductor_on_gpu_only(request, monkeypatch):
    """On the CPU it builds C++ for seconds, so there the rewritten graph runs as it is."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(torch._inductor, "compile", lambda module, *_: module.forward)


def normal(*shape, dtype=BF16, seed=0):
    return Random((shape, seed)).uniform(shape, -2, 2, dtype)


def qkv(batch=3, heads=4, kv_heads=2, queries=1, keys=37, size=64, dtype=BF16):
    k, v = (normal(batch, kv_heads, keys, size, dtype=dtype, seed=seed) for seed in "kv")
    return normal(batch, heads, queries, size, dtype=dtype), k, v


def rows(columns=96, dtype=BF16, weight_dtype=None):
    return normal(2, 3, columns, dtype=dtype), normal(columns, dtype=weight_dtype or dtype)


def assert_same(actual, expected):
    """Either side may round twice in 16 bits, with terms of up to 2. In fp32, the logits' errors dominate."""
    for a, b in zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True):
        tolerance = max(2 * torch.finfo(b.dtype).eps, 1e-4) if b.is_floating_point() else 0
        torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance / 2, equal_nan=True)


def compile_and_compare(function, inputs, device="cpu", always=True):
    compiler = Backend(always=always)
    compiled = torch.compile(function, backend=compiler, fullgraph=True)
    results = []
    for candidate in (compiled, function):
        torch.manual_seed(0)
        results.append(candidate(*Copier(device)(inputs)))
    assert_same(*results)
    return compiler


def llama_norm(x, weight, eps=0.1, dim=-1, power=2):
    wide = x.to(torch.float32)
    variance = wide.pow(power).mean(dim, keepdim=True)
    return weight * (wide * torch.rsqrt(variance + eps)).to(x.dtype)


def inverse_rms(x):
    return (0.1 + torch.mean(x * x, dim=[-1], keepdim=True)).rsqrt()


def gemma_norm(x, weight):
    return (x.float() * inverse_rms(x.float()) * (1.0 + weight.float())).type_as(x)


def builtin_norm(x, weight, eps=0.1):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def norm_with_a_write_between(x, weight):
    scale = inverse_rms(x)
    x[0].zero_()
    return x * scale * weight


def norm_that_also_returns_its_scale(x, weight):
    scale = inverse_rms(x)
    return x * scale * weight, scale


def argmax_before_a_transpose_in_place(x):
    y = x + 1
    ids = y.argmax(-1)
    return ids, y.transpose_(0, 1)


def under_autocast(*inputs):
    with torch.autocast("cpu", BF16):
        return gqa(*inputs)


def ties_and_nan():
    x = normal(4, 300, dtype=F32)
    x[0, [7, 200]], x[1, [90, 250]], x[2] = 9, torch.nan, -torch.inf
    return (x,)


# Each entry is a function and what makes its inputs.
REPLACED = {
    "flash_decode": {
        "mha": (sdpa, partial(qkv, kv_heads=4, dtype=F16)),
        "gqa-scale": (partial(gqa, scale=0.03, dropout_p=0.0, is_causal=False), qkv),
        "one-broadcast-head": (sdpa, partial(qkv, kv_heads=1, dtype=F32)),
        "token-major": (gqa, lambda: [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(batch=1)]),
        "part-of-a-cache": (lambda q, k, v: gqa(q, k[:, :, 3:20], v[:, :, 3:20]).view(3, -1), qkv),
    },
    "argmax": {
        "ties-and-nan": (lambda x: x.argmax(-1), ties_and_nan),
        "keepdim": (lambda x, _: torch.argmax(x, dim=2, keepdim=True), rows),
        "vector": (lambda _, x: x.argmax(), rows),
        "transposed": (lambda x, _: x[0].T.argmax(1), rows),
    },
    "rmsnorm": {
        "builtin": (builtin_norm, rows),
        "builtin-default-eps": (lambda x, weight: builtin_norm(x / 4096, weight, None), rows),
        "llama": (llama_norm, rows),
        "llama-f32": (llama_norm, partial(rows, 50, F32)),
        "gemma": (gemma_norm, partial(rows, dtype=F16, weight_dtype=F32)),
        "operators": (lambda x, w: ((x**2).mean(2, True) + 0.1).rsqrt() * x * w, partial(rows, dtype=F32)),
    },
}

# Each entry also has a part of the reason.
KEPT = {
    "flash_decode": {
        "two-queries": (gqa, partial(qkv, queries=2), "more than one query"),
        "mask": (gqa, lambda: (*qkv(), normal(1, 37) > 0), "mask"),
        "causal": (partial(gqa, is_causal=True), qkv, "is_causal"),
        "dropout": (partial(gqa, dropout_p=0.5), qkv, "dropout"),
        "float64": (gqa, partial(qkv, dtype=torch.float64), "not fp16"),
        "autocast": (under_autocast, partial(qkv, dtype=F32), "mixed dtypes"),
        "three-dimensions": (lambda q, k, v: gqa(q[0], k[0], v[0]), qkv, "not [batch"),
        "narrow-v": (lambda q, k, v: gqa(q, k, v[..., :32]), qkv, "differ in shape"),
        "broadcast-batch": (lambda q, k, v: gqa(q, k[:1], v[:1]), qkv, "batch is broadcast"),
        "broadcast-query": (sdpa, partial(qkv, heads=1), "query is broadcast"),
        "head-size": (gqa, partial(qkv, size=20), "head size"),
        "many-requests": (sdpa, partial(qkv, 65537, 1, 1, keys=2, size=8), "too large"),
        "offset": (lambda *x: gqa(*(y[..., 4:36] for y in x)), qkv, "aligned"),
        "row-stride": (lambda *x: gqa(*(y[..., :8] for y in x)), partial(qkv, size=12), "aligned"),
        "inner-stride": (lambda *x: gqa(*(y[..., ::2] for y in x)), qkv, "aligned"),
        "vmap": (lambda *x: torch.vmap(gqa)(*(y[None] for y in x)), qkv, "plain tensor"),
    },
    "argmax": {
        "other-dimension": (lambda x, _: x.argmax(1), rows, "last dimension"),
        "flattened": (lambda x, _: x.argmax(), rows, "last dimension"),
        "scalar": (lambda x, _: x[0, 0, 0].argmax(-1), rows, "last dimension"),
        "integers": (lambda x, _: x.int().argmax(-1), rows, "not fp16"),
        "transposed-later": (lambda x, _: argmax_before_a_transpose_in_place(x), rows, "in place"),
    },
    "rmsnorm": {
        "no-weight": (lambda x, _: builtin_norm(x, None), rows, "no weight"),
        "two-dimensions": (lambda x, _: F.rms_norm(x, x.shape[1:], x[0]), rows, "not a vector"),
        "one-weight": (lambda x, weight: llama_norm(x, weight[:1]), rows, "not a vector"),
        "number-weight": (lambda x, _: llama_norm(x, 2.0), rows, "plain tensor"),
        "promoted": (llama_norm, partial(rows, weight_dtype=F32), "another dtype"),
        "16-bit-sum": (lambda x, weight: x * inverse_rms(x) * weight, rows, "fp32"),
        "narrowed": (lambda x, w: (x * inverse_rms(x)).half() * w, partial(rows, dtype=F32), "another dtype"),
        "tensor-eps": (llama_norm, lambda: (*rows(), torch.tensor(0.1)), "eps is not a constant"),
        "negative-eps": (partial(llama_norm, eps=-0.1), rows, "negative"),
        "write-between": (norm_with_a_write_between, partial(rows, dtype=F32), "other work"),
        "shared-step": (norm_that_also_returns_its_scale, partial(rows, dtype=F32), "used elsewhere"),
        "transposed": (lambda x, weight: llama_norm(x.transpose(0, 1), weight), rows, "not contiguous"),
    },
}


def each(table):
    return [pytest.param(op, *entry, id=f"{op}-{name}") for op in table for name, entry in table[op].items()]


@backends.on_public_ops
@pytest.mark.parametrize(("op", "function", "make_inputs"), each(REPLACED))
def test_replaced(backend, op, function, make_inputs, inductor_on_gpu_only):
    compiler = compile_and_compare(function, make_inputs(), backend.device)
    assert (compiler.replaced, compiler.kept) == ({op: 1}, {})


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(("op", "function", "make_inputs", "why"), each(KEPT))
def test_kept(op, function, make_inputs, why, inductor_on_gpu_only):
    compiler = compile_and_compare(function, make_inputs())
    (((kept_op, reason), count),) = compiler.kept.items()
    assert (compiler.replaced, kept_op, count) == ({}, op, 1)
    assert why in reason


def test_what_only_looks_like_a_norm_is_not_one(inductor_on_gpu_only):
    def function(x, weight):
        return llama_norm(x, weight, dim=1), llama_norm(x, weight, power=4), x * inverse_rms(x + 1) * weight

    compiler = compile_and_compare(function, rows(dtype=F32))
    assert not compiler.replaced and not compiler.kept


@pytest.mark.parametrize("gradients", [False, True])
def test_gradients_keep_torchs_ops(gradients, inductor_on_gpu_only):
    def function(q, k, v, weight):
        out = llama_norm(gqa(q, k, v), weight)
        return out, out.argmax(-1)

    inputs = [x.requires_grad_() for x in (*qkv(dtype=F32), normal(64, dtype=F32))]
    compiler = Backend(always=True)
    with torch.set_grad_enabled(gradients):
        results, expected = torch.compile(function, backend=compiler)(*inputs), function(*inputs)
    assert_same(results, expected)
    assert set(compiler.replaced) == ({"argmax"} if gradients else {"argmax", "rmsnorm", "flash_decode"})
    if gradients:
        assert_same(*(torch.autograd.grad(out.sum(), inputs) for out, _ in (results, expected)))


def between_products(x, weight):
    matrix = weight.expand(WIDE, -1) / WIDE
    return F.linear(llama_norm(F.linear(x[0, :1], matrix).view(1, 1, -1), weight), matrix[:4])


@pytest.mark.parametrize(
    ("function", "inputs", "why"),
    [
        (llama_norm, rows(WIDE), None),
        (between_products, rows(WIDE, F32), None),
        (llama_norm, rows(128), "Inductor's kernel suits this width"),
        (lambda x, weight: llama_norm(x + x, weight), rows(WIDE), "Inductor can fuse it"),
        (lambda x, weight: llama_norm(x, weight).relu(), rows(WIDE), "Inductor can fuse it"),
        (lambda x: (x[:, -1] * 2).argmax(-1), rows(LONG)[:1], None),
        (lambda x: x.expand(40, -1, -1, -1).argmax(-1), rows(LONG)[:1], "Inductor can fuse it"),
        (lambda x: x.argmax(-1), rows(256)[:1], "the rows are short"),
        (lambda x: x[..., ::2].argmax(-1), rows(2 * LONG)[:1], "the rows would be copied"),
    ],
)
def test_by_default_only_what_should_be_faster(function, inputs, why, inductor_on_gpu_only, monkeypatch):
    monkeypatch.setattr(_graph, "_FAST_DEVICE", "cpu")
    compiler = compile_and_compare(function, inputs, always=False)
    assert compiler.replaced.total() == (why is None)
    assert [reason for _, reason in compiler.kept] == [why] * (why is not None)


def test_by_default_nothing_on_the_cpu(inductor_on_gpu_only):
    compiler = compile_and_compare(gqa, qkv(), always=False)
    assert (compiler.replaced, compiler.kept) == ({}, {("flash_decode", "not on a CUDA GPU"): 1})


class Layer(torch.nn.Module):
    """Inductor has no kernel of its own to build for this, once it is rewritten."""

    def __init__(self):
        super().__init__()
        self.eps, self.scale = 0.1, 0.2

    def forward(self, q, k, v, weight):
        return gqa(llama_norm(q, weight, self.eps), k, v, scale=self.scale)


def layer_inputs(device, **sizes):
    return Copier(device)((*qkv(**sizes, dtype=F32), normal(sizes.get("size", 64), dtype=F32)))


@backends.on_public_ops
def test_one_graph_serves_every_size_and_follows_its_floats(backend):
    layer, compiler = Layer(), Backend(always=True)
    compiled = torch.compile(layer, backend=compiler, fullgraph=True, dynamic=True)
    for batch, keys in ((3, 37), (5, 300), (2, 2)):
        inputs = layer_inputs(backend.device, batch=batch, keys=keys)
        assert_same(compiled(*inputs), layer(*inputs))
    assert compiler.replaced == {"flash_decode": 1, "rmsnorm": 1}
    layer.eps, layer.scale = 3.0, 0.5
    assert_same(compiled(*inputs), layer(*inputs))


def test_a_dynamic_size_that_the_op_would_refuse_gets_another_graph(inductor_on_gpu_only):
    compiler = Backend(always=True)
    compiled = torch.compile(gqa, backend=compiler, fullgraph=True, dynamic=True)
    for size in (64, 32, 20):
        assert_same(compiled(*qkv(size=size)), gqa(*qkv(size=size)))
    assert (compiler.replaced.total(), compiler.kept.total()) == (1, 1)


@pytest.mark.cuda
def test_a_later_call_may_be_misaligned():
    def shifted(x):
        return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)

    inputs, compiler = Copier("cuda")(qkv()), Backend()
    compiled = torch.compile(gqa, backend=compiler, fullgraph=True)
    assert_same(compiled(*inputs), gqa(*inputs))
    assert_same(compiled(*map(shifted, inputs)), gqa(*inputs))
    assert compiler.replaced == {"flash_decode": 1}


@pytest.mark.cuda
def test_reduce_overhead():
    counters, layer, compiler = torch._dynamo.utils.counters, Layer(), Backend(always=True)
    counters.clear()
    compiled = torch.compile(layer, backend=compiler, fullgraph=True, mode="reduce-overhead")
    for step in range(4):  # A warm-up, a capture, then replays
        inputs = [x + step / 8 for x in layer_inputs("cuda")]
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(compiled(*inputs), layer(*inputs))
    assert compiler.replaced.total() == 2 and counters["inductor"]["cudagraph_skips"] == 0


def test_mode_and_options_reach_inductor(monkeypatch):
    settings = []
    monkeypatch.setattr(torch._inductor, "compile", lambda module, _, x: settings.append(x) or module.forward)
    for keywords in ({"mode": "reduce-overhead"}, {"options": {"max_autotune": True}}):
        torch.compile(gqa, backend=Backend(), **keywords)(*qkv())
    assert settings == [{"triton.cudagraphs": True}, {"max_autotune": True}]


def test_no_global_setting_changes():
    def settings():
        return [module.config.get_config_copy() for module in (torch._inductor, torch._dynamo)]

    before = settings()
    compiler = importlib.reload(torch_compile).Backend(always=True)
    torch.compile(gqa, backend=compiler, options={"max_autotune": True})(*qkv())
    assert compiler.replaced and settings() == before


def test_inductors_cache_serves_rewritten_and_plain_graphs_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    counters, inputs = torch._dynamo.utils.counters, qkv(kv_heads=4)
    history = []
    for compiler in (Backend(always=True), "inductor", Backend(always=True), "inductor"):
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(lambda *x: sdpa(*x), backend=compiler)
        compiled(*inputs)
        with torch.autograd.profiler.profile() as profile:
            compiled(*inputs)
        ours = any(event.name == "decodeops::flash_decode" for event in profile.function_events)
        history.append((ours, counters["aot_autograd"]["autograd_cache_hit"]))
    assert history == [(True, 0), (False, 0), (True, 1), (False, 1)]


def test_a_llama_from_transformers(inductor_on_gpu_only):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=50)
    )

    def step(token, cache):
        logits = model(token, None, None, cache).logits
        return logits, logits[:, -1].argmax(-1)

    compiler, results = Backend(always=True), []
    with torch.no_grad():
        for function in (torch.compile(step, backend=compiler), step):
            cache = model.eval()(torch.arange(10).view(2, 5)).past_key_values
            results.append(function(torch.tensor([[7], [9]]), cache))
    assert_same(*results)
    assert (compiler.replaced["rmsnorm"], compiler.replaced["argmax"]) == (3, 1)
    # Some releases of transformers always build a mask when they are compiled.
    assert compiler.replaced["flash_decode"] + compiler.kept["flash_decode", "there is a mask"] == 1
